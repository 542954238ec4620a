package examples_test

import (
	"runtime"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestMain(m *testing.M) { lab.Main(m, nil) }

// localTransport is what two processes on this machine get by default.
func localTransport() string {
	if runtime.GOOS == "linux" {
		return "shm"
	}
	return "tcp"
}

// start runs a program that may use the given transports, or any if none is given.
func start(t *testing.T, transports string, argv ...string) *lab.Process {
	t.Helper()
	return lab.Loopback().Exec(t, lab.Options{Env: []string{
		"RDMANET_TRANSPORTS=" + transports, "RDMANET_SETUP_TIMEOUT=20s", "RDMANET_STALL_TIMEOUT=20s",
	}}, argv...)
}

// output is start for a program that must succeed. It returns what that printed.
func output(t *testing.T, transports string, argv ...string) string {
	t.Helper()
	p := start(t, transports, argv...)
	require.NoError(t, p.Wait(t))
	return p.Output()
}

// quickstartPattern matches the whole output when every stack has the given
// transport and is followed by what reason matches.
func quickstartPattern(transport, reason string) string {
	rest := ` +` + transport + ` +\d+\.\d µs per round trip\n` + reason
	return `^gRPC` + rest + `HTTP` + rest + `yamux` + rest + `$`
}

func TestQuickstart(t *testing.T) {
	program := lab.Program(t, "examples/quickstart")
	t.Run("SaysWhyItGotTCP", func(t *testing.T) {
		assert.Regexp(t, quickstartPattern("tcp", ` +reason: disabled: .+\n`), output(t, "tcp", program))
	})
	t.Run("FindsSharedMemory", func(t *testing.T) {
		if localTransport() != "shm" {
			t.Skip("shared memory needs Linux")
		}
		assert.Regexp(t, quickstartPattern("shm", ""), output(t, "", program))
	})
	t.Run("NamesAMistypedVariable", func(t *testing.T) {
		p := start(t, "rmda", program)
		require.Error(t, p.Wait(t))
		assert.Contains(t, p.Stderr(), `RDMANET_TRANSPORTS="rmda"`)
	})
}

func TestRDMAQuickstart(t *testing.T) {
	lab.RequireRDMA(t)
	assert.Regexp(t, quickstartPattern("rdma", ""), output(t, "rdma", lab.Program(t, "examples/quickstart")))
}

func TestGRPCClientReachesTheServer(t *testing.T) {
	server := start(t, "", lab.Program(t, "examples/grpc/server"), "-listen", "127.0.0.1:0")
	address, ok := strings.CutPrefix(server.Line(t), "listening on ")
	require.True(t, ok)

	got := output(t, "", lab.Program(t, "examples/grpc/client"), "-target", address)
	assert.Regexp(t, "^SERVING over "+localTransport()+"\n", got)
	assert.Equal(t, "/grpc.health.v1.Health/Check over "+localTransport(), server.Line(t))
}

func TestHTTPFetchesItsPage(t *testing.T) {
	assert.Equal(t, "hello over "+localTransport()+"\n", output(t, "", lab.Program(t, "examples/http")))
}

func TestYamuxEchoesEachStream(t *testing.T) {
	over := " over " + localTransport() + "\n"
	assert.Equal(t, "one"+over+"two"+over+"three"+over, output(t, "", lab.Program(t, "examples/yamux")))
}
