package integration

import (
	"net"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/net/netutil"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestWrappedListeners(t *testing.T) { checkWrappers(t, testnet.SharedMemory(t)) }

func TestRDMAWrappedListeners(t *testing.T) { checkWrappers(t, testnet.RDMA(t)) }

func checkWrappers(t *testing.T, network testnet.Network) {
	config := rdmanet.ListenConfig{Config: testnet.Config(network.Transport)}
	t.Run("PassesConnectionsOn", func(t *testing.T) {
		leak.Check(t)
		inner := announcing{plainListener(t, network), make(chan struct{})}
		l := config.Wrap(inner)
		defer l.Close()
		accepted := acceptOne(l)
		<-inner.accepting // a wrapper's dialers wait for their links only while an Accept does
		dialed, err := network.Dial(t.Context(), "tcp", l.Addr().String())
		requireHealthy(t, wayOf(network), network.Adopt(t, dialed, err), accepted(t))
	})
	t.Run("HidesConnections", func(t *testing.T) {
		leak.Check(t)
		l := config.Wrap(netutil.LimitListener(plainListener(t, network), 2))
		defer l.Close()
		accepted := acceptOne(l)
		client, err := network.Dial(t.Context(), "tcp", l.Addr().String())
		require.NoError(t, err)
		defer client.Close()
		server := accepted(t)
		exchange(t, client, server)
		info := rdmanet.Inspect(server)
		require.Equal(t, rdmanet.TCP, info.Transport)
		require.ErrorContains(t, info.Reason, "limitListenerConn")
	})
}

// announcing is a listener for one Accept, which tells when that has begun.
type announcing struct {
	net.Listener
	accepting chan struct{}
}

func (a announcing) Accept() (net.Conn, error) {
	close(a.accepting)
	return a.Listener.Accept()
}

func plainListener(t *testing.T, n testnet.Network) net.Listener {
	t.Helper()
	n.Listen = net.Listen
	return n.Listener(t)
}

// acceptOne accepts in the background. The result waits for that.
func acceptOne(l net.Listener) func(*testing.T) net.Conn {
	var c net.Conn
	done := start(func() (err error) { c, err = l.Accept(); return err })
	return func(t *testing.T) net.Conn {
		t.Helper()
		require.NoError(t, await(t, done))
		t.Cleanup(func() { _ = c.Close() })
		return c
	}
}
