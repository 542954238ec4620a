package integration

import (
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/hashicorp/yamux"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

var stacks = []scenario{bulkFlowsBothWaysAtOnce, interopCasesPassOverGRPC, everyHTTPVersionWorks, yamuxCarriesAHundredStreams}

func TestStacks(t *testing.T) {
	t.Run("tcp", func(t *testing.T) { loopbackRoute(testnet.TCP()).run(t, stacks...) })
	t.Run("shm", func(t *testing.T) { loopbackRoute(testnet.SharedMemory(t)).run(t, stacks...) })
}

func TestRDMAStacks(t *testing.T) {
	rdmaRoute(t).run(t, stacks...)
}

var (
	bulkUp   = testnet.Payload{Seed: 40, Size: 64 * mib}
	bulkDown = testnet.Payload{Seed: 41, Size: 64 * mib}
)

func serveBulk(l net.Listener) error {
	return serveEach(l, func(c net.Conn) {
		printOutcome(duplex(c, bulkDown, bulkUp))
		printOutcome(testnet.Payload{}.VerifyAll(c))
	})
}

// printOutcome tells the test how a step in another process went.
func printOutcome(err error) {
	if err != nil {
		fmt.Printf("%q\n", err)
		return
	}
	fmt.Println("ok")
}

func bulkFlowsBothWaysAtOnce(t *testing.T, r route) {
	server := r.serve(t, serveBulk)
	c := server.dial(t)
	require.NoError(t, duplex(c, bulkUp, bulkDown))
	require.Equal(t, "ok", server.Line(t))
	server.requireOneConn(t)

	require.NoError(t, c.CloseWrite())
	require.Equal(t, "ok", server.Line(t))
	require.Same(t, io.EOF, readByte(c))
}

// yamuxConfig is the default, with time for a hundred streams in an emulated guest.
func yamuxConfig() *yamux.Config {
	config := yamux.DefaultConfig()
	config.ConnectionWriteTimeout = testnet.Patience
	return config
}

func serveYamux(l net.Listener) error {
	return serveEach(l, func(c net.Conn) {
		if session, err := yamux.Server(c, yamuxConfig()); err == nil {
			_ = serveEcho(session) // It ends with the session.
		}
	})
}

func yamuxCarriesAHundredStreams(t *testing.T, r route) {
	server := r.serve(t, serveYamux)
	session, err := yamux.Client(server.dial(t), yamuxConfig())
	require.NoError(t, err)
	defer session.Close()

	streams := make([]net.Conn, 100)
	for i := range streams {
		streams[i], err = session.Open()
		require.NoError(t, err)
	}
	require.Equal(t, len(streams), session.NumStreams())
	var echoes errgroup.Group
	for i, stream := range streams {
		payload := testnet.Payload{Seed: uint64(i), Size: 1 + i*613}
		if i%20 == 0 {
			payload.Size = 600 * kib // More than a stream's window.
		}
		echoes.Go(func() error { return duplex(stream, payload, payload) })
	}
	require.NoError(t, echoes.Wait())
	r.RequireTransport(t, streams[0])
	server.requireOneConn(t)
}
