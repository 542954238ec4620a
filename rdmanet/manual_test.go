package rdmanet_test

import (
	"go/ast"
	"go/parser"
	"go/token"
	"os"
	"os/exec"
	"reflect"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
)

// rows returns the cells of the table rows in a page that match first.
func rows(t *testing.T, page, first string) (found [][]string) {
	text, err := os.ReadFile("../docs/" + page)
	require.NoError(t, err)
	for _, row := range regexp.MustCompile(`(?m)^\| `+first+`.*`).FindAllString(string(text), -1) {
		found = append(found, strings.Split(strings.Trim(strings.ReplaceAll(row, "`", ""), "| \r"), " | "))
	}
	return found
}

func TestManualHasTheSettingsOfTheCode(t *testing.T) {
	var variables, fields, wantFields []string
	documented := map[string]string{}
	for _, row := range rows(t, "settings.md", "`RDMANET_") {
		variables = append(variables, row[0])
		if row[1] != "none" {
			fields = append(fields, row[1])
		}
		if !strings.Contains(row[2], " ") && row[2] != "none" {
			documented[row[0]] = row[2]
		}
	}
	for _, field := range reflect.VisibleFields(reflect.TypeFor[rdmanet.Config]()) {
		wantFields = append(wantFields, field.Name)
	}
	assert.ElementsMatch(t, settings.Variables(), variables)
	assert.ElementsMatch(t, wantFields, fields)

	defaults, err := settings.FromEnv(func(name string) string { return documented[name] })
	require.NoError(t, err)
	assert.GreaterOrEqual(t, len(documented), 5)
	defaults.AwaitSetup = false // which any value of RDMANET_SETUP_TIMEOUT sets
	assert.Equal(t, settings.Default(), *defaults)
}

func TestManualHasTheReasonsOfTheCode(t *testing.T) {
	var got, want []string
	for _, row := range rows(t, "reasons.md", "`") {
		got = append(got, row[0]+": "+strings.ToLower(strings.TrimSuffix(row[2], ".")))
	}
	for _, code := range reason.Codes() {
		want = append(want, string(code)+": "+strings.ToLower(strings.ReplaceAll(code.Remedy(), "`", "")))
	}
	assert.ElementsMatch(t, want, got)

	source, err := parser.ParseFile(token.NewFileSet(), "reason.go", nil, 0)
	require.NoError(t, err)
	constants := 0
	for node := range ast.Preorder(source) {
		if spec, ok := node.(*ast.ValueSpec); ok && spec.Names[0].IsExported() {
			constants++
		}
	}
	assert.Len(t, reason.Codes(), constants, "each code has a constant")
}

func TestImportsStaySmall(t *testing.T) {
	list := exec.Command("go", "list", "-deps", "-f", "{{.ImportPath}} {{with .Module}}{{.Path}}{{end}}", ".")
	out, err := list.Output()
	require.NoError(t, err)
	for line := range strings.Lines(string(out)) {
		pkg, module, _ := strings.Cut(strings.TrimSpace(line), " ")
		assert.Contains(t, []string{"", "github.com/go-rdma/rdma", "github.com/ebitengine/purego", "golang.org/x/sys"}, module, pkg)
		assert.NotContains(t, []string{"net/http", "crypto/tls", "os/exec", "testing", "regexp", "text/template"}, pkg)
	}
	assert.Contains(t, string(out), "golang.org/x/sys")
}
