//go:build amd64 || arm64

package buildstep

import (
	"bufio"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const withRDMA, withoutRDMA = "shared memory and RDMA", "shared memory and no RDMA"

func requireIdentity(t *testing.T, program, transports string) {
	t.Helper()
	require.Equal(t, program+": built by `rdmanet go`, with "+transports+"\n", run(t, ".", tool(t), "identify", program).stdout)
}

func hasCgo(t *testing.T) bool { return run(t, ".", "go", "env", "CGO_ENABLED").stdout == "1\n" }

func usualTransports(t *testing.T) string {
	if hasCgo(t) {
		return withRDMA
	}
	return withoutRDMA
}

func TestIdentify(t *testing.T) {
	requireIdentity(t, convertedWays(t), usualTransports(t))
	for file, why := range map[string]string{
		plainWays(t): "was not built by `rdmanet go`",
		tool(t):      "was not built by `rdmanet go`",
		"doc.go":     "unrecognized file format",
		"absent":     "no such file",
	} {
		r := attempt(t, ".", tool(t), "identify", file)
		assert.Equal(t, 1, r.status, file)
		assert.Empty(t, r.stdout, file)
		assert.Contains(t, r.stderr, why)
	}
}

func TestOutputAndStatusAreGos(t *testing.T) {
	dir := write(t, t.TempDir(), map[string]string{"go.mod": "module m\n\ngo 1.24\n", "m.go": "package m\n\nvar _ = absent\n"})
	for _, args := range []string{"version", "env GOROOT", "help", "nonsense", "build", "build -nonsense", "install ./absent", "test -h"} {
		want := attempt(t, dir, strings.Fields("go "+args)...)
		got := attempt(t, dir, append([]string{tool(t), "go"}, strings.Fields(args)...)...)
		if !hasCgo(t) && strings.HasPrefix(got.stderr, "rdmanet: this build has") {
			_, got.stderr, _ = strings.Cut(got.stderr, "\n")
		}
		assert.Equal(t, want, got, args)
	}
}

// The tool becomes the command, so no signal can stop between them.
func TestSignalsReachTheCommand(t *testing.T) {
	for _, args := range [][]string{{"go", "run", ".", "wait"}, {"with", convertedWays(t), "wait"}} {
		cmd := command(t, source, append([]string{"GOTMPDIR=" + t.TempDir(), tool(t)}, args...)...)
		input, err := cmd.StdinPipe()
		require.NoError(t, err)
		output, err := cmd.StdoutPipe()
		require.NoError(t, err)
		require.NoError(t, cmd.Start())
		line, err := bufio.NewReader(output).ReadString('\n')
		require.NoError(t, err)
		require.Equal(t, "waiting\n", line)
		require.NoError(t, cmd.Process.Signal(syscall.SIGTERM))
		require.EqualError(t, cmd.Wait(), "signal: terminated", args)
		_ = input.Close()
	}
}

func TestWith(t *testing.T) {
	program := filepath.Join(t.TempDir(), "program")
	// The script has the tool build by either name, and calls `with` again.
	script := `"$0" with sh -c 'go build -ldflags=-s -o "$0" .' "$1" && "$0" go version && "$1" exit`
	r := attempt(t, source, tool(t), "with", "sh", "-c", script, tool(t), program)
	require.Equal(t, 7, r.status, r.stderr)
	assert.Equal(t, run(t, ".", "go", "version").stdout, r.stdout)
	requireIdentity(t, program, usualTransports(t))
	assert.Equal(t, r.stdout, run(t, ".", tool(t), "with", "go", "version").stdout)

	r = attempt(t, ".", tool(t), "with", "absent-command")
	assert.Equal(t, 1, r.status)
	assert.Contains(t, r.stderr, `"absent-command": executable file not found`)
	assert.Equal(t, 2, attempt(t, ".", tool(t), "with").status)
}

func TestACopyOfTheToolMayBeNamedGo(t *testing.T) {
	text, err := os.ReadFile(tool(t))
	require.NoError(t, err)
	bin := write(t, t.TempDir(), map[string]string{"go": string(text)})
	got := run(t, ".", "PATH="+bin+":"+os.Getenv("PATH"), filepath.Join(bin, "go"), "version")
	assert.Equal(t, run(t, ".", "go", "version"), got)
}
