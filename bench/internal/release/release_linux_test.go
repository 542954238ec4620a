package release

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTodaysWorkerGetsTheRevisionsLibrary(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("needs git")
	}
	checkout := t.TempDir()
	const modules = "module " + library + "/bench\ngo 1.24\nrequire " + library + " v0.0.0\nreplace " + library + " => ..\n"
	require.NoError(t, os.CopyFS(checkout, fstest.MapFS{
		"go.mod":       {Data: []byte("module " + library + "\ngo 1.24\n")},
		"library.go":   {Data: []byte(`package rdma; const Age = "old"`)},
		"bench/go.mod": {Data: []byte(modules)},
		"bench/go.sum": {},

		"bench/internal/release/worker/main.go": {Data: []byte(`package main; import "` + library + `"; func main() { print("old worker, ", rdma.Age) }`)},
	}))
	commit := exec.Command("sh", "-ec", `git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm old
		sed -i s/old/new/ library.go bench/internal/release/worker/main.go`)
	commit.Dir = checkout
	output, err := commit.CombinedOutput()
	require.NoError(t, err, "%s", output)

	source := filepath.Join(checkout, "bench")
	program, err := Build(t.Context(), source, "HEAD", t.TempDir())
	require.NoError(t, err)
	output, err = exec.Command(program).CombinedOutput()
	require.NoError(t, err)
	assert.Equal(t, "new worker, old", string(output))
	after, err := os.ReadFile(filepath.Join(source, "go.mod"))
	require.NoError(t, err)
	assert.Equal(t, modules, string(after))

	_, err = Build(t.Context(), source, "v9", t.TempDir())
	assert.ErrorContains(t, err, "v9")
}
