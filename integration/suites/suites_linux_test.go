package suites

import (
	"bytes"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/integration/suites/swap"
	"github.com/go-rdma/rdma/rdmanet"
)

var full = flag.Bool("full", false, "run the suites, which takes minutes")

// A suite is the tests of one package of another module.
type suite struct {
	module, folder string
	file           string            // in which the tests make their connections
	swaps          map[string]string // in that file
}

var suites = map[string]suite{
	"yamux": {
		module: "github.com/hashicorp/yamux", folder: ".", file: "session_test.go",
		swaps: map[string]string{
			`net.ListenTCP("tcp", nil)`: `swap.Listen("tcp", "127.0.0.1:0")`,
			"net.DialTimeout(":          "swap.DialTimeout(",
		},
	},
	"ssh": {
		module: "golang.org/x/crypto", folder: "ssh", file: "handshake_test.go",
		swaps: map[string]string{"net.Listen(": "swap.Listen(", "net.Dial(": "swap.Dial("},
	},
}

func TestSuites(t *testing.T) {
	if !*full {
		t.Skip("needs -full, as in make soak-suites")
	}
	for name, s := range suites {
		t.Run(name, func(t *testing.T) {
			program := s.build(t)
			reference, _ := program.run(t, swap.Reference+"=1")
			for _, mode := range []rdmanet.Upgrade{rdmanet.UpgradeDial, rdmanet.UpgradeBackground} {
				t.Run(string(mode), func(t *testing.T) {
					got, totals := program.run(t, "RDMANET_UPGRADE="+string(mode))
					passed := 0
					for test, want := range reference {
						if want.action != "pass" {
							t.Logf("on kernel TCP, %s ends in %q", test, want.action)
						} else if assert.Equal(t, "pass", got[test].action, "%s:\n%s", test, got[test].output) {
							passed++
						}
					}
					t.Logf("%d of %d tests pass; %+v", passed, len(reference), totals)
					assert.Greater(t, passed, len(reference)*9/10)
					assert.Positive(t, totals.ByLink)
					if mode == rdmanet.UpgradeDial {
						assert.Greater(t, totals.ByLink, totals.ByTCP, "most bytes go by shared memory")
						assert.Equal(t, totals.Opened, totals.Linked, "every connection has had a link")
					}
				})
			}
		})
	}
}

// goCommand runs the go command in dir, and returns its output.
func goCommand(t *testing.T, dir string, args ...string) []byte {
	t.Helper()
	var problems bytes.Buffer
	command := exec.CommandContext(t.Context(), "go", args...)
	command.Dir, command.Stderr = dir, &problems
	output, err := command.Output()
	require.NoError(t, err, "go %v: %s%s", args, output, &problems)
	return output
}

// A program is the folder of a suite, with its compiled tests.
type program string

const binary = "suite.test"

// build compiles a copy of the suite, in a workspace that gives it this module's dependencies.
func (s suite) build(t *testing.T) program {
	t.Helper()
	var original struct{ Dir string }
	require.NoError(t, json.Unmarshal(goCommand(t, ".", "mod", "download", "-json", s.module), &original))
	root := t.TempDir()
	require.NoError(t, os.CopyFS(root, os.DirFS(original.Dir)))
	dir := filepath.Join(root, s.folder)

	source, err := os.ReadFile(filepath.Join(dir, s.file))
	require.NoError(t, err)
	text := strings.Replace(string(source), "import (", `import ("github.com/go-rdma/rdma/integration/suites/swap"`, 1)
	for theirs, ours := range s.swaps {
		require.Contains(t, text, theirs)
		text = strings.ReplaceAll(text, theirs, ours)
	}
	text += "\nfunc TestMain(m *testing.M) { swap.Main(m) }\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, s.file), []byte(text), 0o600))

	integration, err := filepath.Abs("..")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(root, "go.mod"), fmt.Appendf(nil, "module %s\n\ngo 1.20\n", s.module), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(root, "go.work"), fmt.Appendf(nil, "go 1.24\n\nuse .\nuse %q\n", integration), 0o600))
	goCommand(t, dir, "test", "-c", "-vet=off", "-o", binary)
	return program(dir)
}

// A result is how one test or subtest has ended.
type result struct{ action, output string }

func (p program) run(t *testing.T, variable string) (map[string]result, swap.Totals) {
	t.Helper()
	report := filepath.Join(t.TempDir(), "report")
	command := exec.CommandContext(t.Context(), "go", "tool", "test2json", "./"+binary, "-test.v=test2json", "-test.timeout=20m")
	command.Dir, command.Env = string(p), append(os.Environ(), variable, swap.Report+"="+report)
	output, _ := command.Output() // tests may fail, but the report must be written

	results := map[string]result{}
	for line := range bytes.Lines(output) {
		var event struct{ Test, Action, Output string }
		require.NoError(t, json.Unmarshal(line, &event))
		r := results[event.Test]
		if r.output += event.Output; event.Action != "output" {
			r.action = event.Action
		}
		results[event.Test] = r
	}
	delete(results, "")

	var totals swap.Totals
	text, err := os.ReadFile(report)
	require.NoError(t, err, "the tests did not come to their end:\n%s", output[max(0, len(output)-20_000):])
	require.NoError(t, json.Unmarshal(text, &totals))
	return results, totals
}
