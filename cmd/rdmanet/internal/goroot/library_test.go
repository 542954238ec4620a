package goroot

import (
	"archive/zip"
	"bytes"
	"encoding/json"
	"io/fs"
	"os"
	"os/exec"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func contents(t *testing.T, archive []byte) map[string]string {
	t.Helper()
	r, err := zip.NewReader(bytes.NewReader(archive), int64(len(archive)))
	require.NoError(t, err)
	files := map[string]string{}
	for _, f := range r.File {
		text, err := fs.ReadFile(r, f.Name)
		require.NoError(t, err)
		files[f.Name] = string(text)
	}
	return files
}

// Proxies may pack the same files in different ways. Each name has the version.
func TestPuregoIsTheRequiredModule(t *testing.T) {
	t.Setenv("GOWORK", "off") // a workspace may choose a newer one
	text, err := exec.CommandContext(t.Context(), "go", "mod", "download", "-json", "github.com/ebitengine/purego").Output()
	require.NoError(t, err, "%s", text)
	var module struct{ Zip string }
	require.NoError(t, json.Unmarshal(text, &module))
	required, err := os.ReadFile(module.Zip)
	require.NoError(t, err)
	assert.True(t, assert.ObjectsAreEqual(contents(t, required), contents(t, puregoZip)), "copy %s to purego.zip", module.Zip)
}
