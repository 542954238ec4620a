package integration

import (
	"context"
	"net"
	"net/netip"
	"testing"
	"time"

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
	t.Run("KeepsTheDeadlineOfATCPListener", func(t *testing.T) {
		leak.Check(t)
		// The first dial may be so slow that it outlasts a deadline.
		for limit := 200 * time.Millisecond; ; limit *= 2 {
			inner := plainListener(t, network).(*net.TCPListener)
			l, deadline := config.Wrap(inner), time.Now().Add(limit)
			t.Cleanup(func() { _ = l.Close() })
			require.NoError(t, inner.SetDeadline(deadline))
			ctx, cancel := context.WithDeadline(t.Context(), deadline)
			dialed, err := network.Dial(ctx, "tcp", l.Addr().String())
			if cancel(); err == nil {
				t.Cleanup(func() { _ = dialed.Close() })
			}
			if err == nil && network.TransportOf(dialed) == network.Transport { // so it has been taken early
				require.NoError(t, acceptAndClose(l))
				_ = requireTimeout(t, await(t, start(func() error { return acceptAndClose(l) })), "accept")
				return
			}
			require.Less(t, limit, testnet.Patience, "no dial has got a link: %v", err)
		}
	})
	t.Run("IsCollectedOnceDropped", func(t *testing.T) {
		leak.Check(t)
		inner, err := net.Listen("tcp", netip.AddrPortFrom(network.Host, 0).String())
		require.NoError(t, err)
		requirePortIsFreed(t, wayOf(network), config.Wrap(netutil.LimitListener(inner, 2)).Addr().String())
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
