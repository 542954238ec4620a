package integration

import (
	"errors"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

var mixedFleets = []scenario{curlReachesTheListener, plainClientIsGreetedFirst, plainServerSeesNoExtraByte}

func TestEitherSideAlone(t *testing.T) {
	loopbackRoute(testnet.SharedMemory(t)).run(t, mixedFleets...)
}

func TestRDMAEitherSideAlone(t *testing.T) {
	rdmaRoute(t).run(t, mixedFleets...)
}

func curlReachesTheListener(t *testing.T, r route) {
	curl, err := exec.LookPath("curl")
	if err != nil {
		t.Skip("curl is not installed")
	}
	server := r.serve(t, serveHTTP)
	path := filepath.Join(t.TempDir(), "download")
	download := r.here.Exec(t, lab.Options{}, curl, "--disable", "--noproxy", "*", "--fail", "--silent", "--show-error",
		"--output", path, "http://"+server.address+"/file")
	require.NoError(t, download.Wait(t))

	file, err := os.Open(path)
	require.NoError(t, err)
	defer file.Close()
	require.NoError(t, servedFile.VerifyAll(file))
	server.requireAccepted(t, 1, rdmanet.TCP)
}

var (
	greeting = testnet.Payload{Seed: 60, Size: 41}
	answer   = testnet.Payload{Seed: 61, Size: 10 * kib}
)

// serveGreeting speaks first, as mail and database servers do, and then expects
// the answer and nothing else.
func serveGreeting(l net.Listener) error {
	return serveEach(l, func(c net.Conn) {
		printOutcome(errors.Join(greeting.Send(c), answer.VerifyAll(c)))
	})
}

// requireGreeting talks to serveGreeting through c, which must be plain TCP.
func requireGreeting(t *testing.T, server *remote, c net.Conn) {
	t.Helper()
	closeIfStuck(t, c)
	tcp, ok := c.(rdmanet.Conn)
	require.True(t, ok, "%T is not an rdmanet.Conn", c)
	require.NoError(t, greeting.Verify(tcp))
	require.NoError(t, errors.Join(answer.Send(tcp), tcp.CloseWrite()))
	require.NoError(t, testnet.Payload{}.VerifyAll(tcp))
	require.Equal(t, "ok", server.Line(t))
	server.requireAccepted(t, 1, rdmanet.TCP)
}

// A listener that waited for the client's first bytes would never greet it.
func plainClientIsGreetedFirst(t *testing.T, r route) {
	server := r.serve(t, serveGreeting)
	c, err := net.Dial("tcp", server.address)
	require.NoError(t, err)
	defer c.Close()
	requireGreeting(t, server, c)
}

func plainServerSeesNoExtraByte(t *testing.T, r route) {
	server := route{testnet.Plain(), r.here, r.peer}.serve(t, serveGreeting)
	c, err := r.Dial(t.Context(), "tcp", server.address)
	require.NoError(t, err)
	defer c.Close()
	assert.Equal(t, rdmanet.ReasonPlainPeer, rdmanet.Inspect(c).Code)
	requireGreeting(t, server, c)
}

func TestRDMAHostWithoutADeviceCostsOneWait(t *testing.T) {
	leak.Check(t)
	here, peer := lab.Guests(t)
	r := route{testnet.RDMA(t), here, peer}
	peer.RemoveDevice(t)
	server := r.serve(t, serveEcho)

	probe := r.probe(t, 3*time.Second)
	for _, want := range []string{"waited=true", "waited=false", "waited=false"} {
		probe.Send(t, server.address)
		assert.Equal(t, "tcp no-answer "+want, probe.Line(t))
		require.Equal(t, "echoed", probe.Line(t))
	}
	server.requireAccepted(t, 3, rdmanet.TCP)

	// The other way round there is nothing to wait for.
	back := route{r.Network, peer, here}
	probe = back.probe(t, 20*time.Second)
	probe.Send(t, back.serve(t, serveEcho).address)
	assert.Equal(t, "tcp no-device waited=false", probe.Line(t))
	require.Equal(t, "echoed", probe.Line(t))
}
