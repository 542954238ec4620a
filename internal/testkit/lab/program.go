package lab

import (
	"net"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab/agent"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

var envSetting = regexp.MustCompile(`^[A-Z][A-Z0-9_]*=`)

// Program builds the main package in dir, which is relative to the repository's
// root, and returns a path that works on every host. Arguments such as
// "CGO_ENABLED=0" go to the environment of go build, and the rest are its
// flags. For a test in a guest, the runner does the building outside.
func Program(t testing.TB, dir string, buildEnvAndFlags ...string) string {
	t.Helper()
	return build(t, agent.Program{Dir: filepath.Join(repositoryRoot(t), dir)}, buildEnvAndFlags)
}

// Converted is [Program] with `rdmanet go build`.
func Converted(t testing.TB, dir string, buildEnvAndFlags ...string) string {
	t.Helper()
	root := repositoryRoot(t)
	return build(t, agent.Program{Dir: filepath.Join(root, dir), Tool: filepath.Join(root, "cmd", "rdmanet")}, buildEnvAndFlags)
}

func build(t testing.TB, p agent.Program, buildEnvAndFlags []string) string {
	t.Helper()
	for _, arg := range buildEnvAndFlags {
		if envSetting.MatchString(arg) {
			p.Env = append(p.Env, arg)
		} else {
			p.Flags = append(p.Flags, arg)
		}
	}
	if Emulated() {
		stream, err := net.Dial("unix", site.BuildSocket)
		require.NoError(t, err, "reaching the runner")
		defer stream.Close()
		path, err := agent.RequestBuild(stream, p)
		require.NoError(t, err)
		return path
	}
	path := filepath.Join(t.TempDir(), filepath.Base(p.Dir))
	if runtime.GOOS == "windows" {
		path += ".exe"
	}
	require.NoError(t, p.Build(t.Context(), path))
	return path
}

// repositoryRoot finds the library's module, in which the others lie.
func repositoryRoot(t testing.TB) string {
	t.Helper()
	dir, err := os.Getwd()
	require.NoError(t, err)
	for {
		if _, err := os.Stat(filepath.Join(dir, "internal", "testkit", "lab")); err == nil {
			return dir
		}
		parent := filepath.Dir(dir)
		require.NotEqual(t, dir, parent, "the test's directory is outside the repository")
		dir = parent
	}
}
