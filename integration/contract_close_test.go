package integration

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func closeDoesNotWaitForTheReader(t *testing.T, n way) {
	client, server := pair(t, n)
	taken := saturate(t, client)
	require.NoError(t, await(t, start(client.Close)))
	require.NoError(t, taken.VerifyAll(server))
}

func closeWakesBlockedCalls(t *testing.T, n way) {
	client, _ := pair(t, n)
	data := floodBytes()
	read := func() error { return readByte(client) }
	send := func() error { return write(client, data) }
	// The second call of each kind waits for the first.
	calls := []<-chan error{start(read), start(read), start(send), start(send)}
	requireBlocked(t, calls...)

	require.NoError(t, await(t, start(client.Close)))
	for i, op := range []string{"read", "read", "write", "write"} {
		require.ErrorIs(t, requireOpError(t, await(t, calls[i]), op), net.ErrClosed)
	}
}

// A call that touched the ring after Close had unmapped it would crash this test.
func closeMayRaceWithAnyCall(t *testing.T, n way) {
	l := n.Listener(t)
	data := floodBytes()[:100*kib]
	for round := range 12 {
		client, server := n.Connect(t, l)
		var calls tasks.Group
		repeat := func(call func() error) {
			calls.Go(func() {
				for call() == nil {
					runtime.Gosched()
				}
			})
		}
		for _, c := range []net.Conn{client, server} {
			buf := make([]byte, 64*kib)
			repeat(func() error { return write(c, data) })
			repeat(func() error { _, err := c.Read(buf); return err })
			repeat(func() error { return c.SetDeadline(time.Now().Add(time.Hour)) })
		}
		time.Sleep(time.Duration(round) * 300 * time.Microsecond)

		halfClosed := start(client.CloseWrite)
		closes := []<-chan error{start(client.Close), start(client.Close), start(server.Close), start(server.Close)}
		succeeded := 0
		for _, done := range closes {
			if err := await(t, done); err == nil {
				succeeded++
			} else {
				require.ErrorIs(t, err, net.ErrClosed)
			}
		}
		assert.Equal(t, 2, succeeded, "one Close of each end succeeds")
		_ = await(t, halfClosed) // Any outcome is right.
		require.NoError(t, await(t, start(func() error { calls.Wait(); return nil })))
	}
}

// crypto/tls sets the write deadline to now just before it closes.
func closeIgnoresAnExpiredDeadline(t *testing.T, n way) {
	client, server := pair(t, n)
	payload := testnet.Payload{Seed: 20, Size: 3 * mib}
	received := start(func() error { return payload.VerifyAll(server) })
	require.NoError(t, write(client, payload.Bytes()))
	require.NoError(t, client.SetDeadline(time.Now()))
	require.NoError(t, client.Close())
	require.NoError(t, await(t, received))
}

func closeWithUnreadInputKeepsTheResponse(t *testing.T, n way) {
	client, server := pair(t, n)
	saturate(t, client)
	response := testnet.Payload{Seed: 21, Size: rdmanet.Inspect(server).RingSize} // more would overflow to TCP
	require.NoError(t, write(server, response.Bytes()))
	require.NoError(t, server.Close())
	// The client learns of the Close before it reads.
	requireBrokenPipe(t, write(client, floodBytes()))
	require.NoError(t, response.Verify(client))
}

// TCP would reset the connection. A TLS peer often closes with an alert unread.
func unreadInputInARingDrawsNoReset(t *testing.T, n way) {
	client, server := pair(t, n)
	requireHealthy(t, n, client, server)
	require.NoError(t, errors.Join(greeting.Send(client), greeting.Send(server), server.Close()))
	require.NoError(t, greeting.VerifyAll(client))
}

// The Close of crypto/tls writes an alert, and returns that write's error.
func firstWriteAfterThePeersCloseSucceeds(t *testing.T, n way) {
	for _, used := range []bool{false, true} {
		client, server := pair(t, n)
		if used {
			requireHealthy(t, n, client, server)
		}
		require.NoError(t, errors.Join(greeting.Send(server), server.Close()))
		require.NoError(t, greeting.VerifyAll(client))
		require.NoError(t, write(client, []byte("alert")))
		requireBrokenPipe(t, await(t, start(func() error {
			for ; ; time.Sleep(time.Millisecond) {
				if err := write(client, []byte("more")); err != nil {
					return err
				}
			}
		})))
	}
}

func listenerCloseWakesEveryAccept(t *testing.T, n way) {
	l := n.Listener(t)
	accept := func() error { return acceptAndClose(l) }
	calls := []<-chan error{start(accept), start(accept), start(accept)}
	requireBlocked(t, calls...)

	require.NoError(t, await(t, start(l.Close)))
	for _, done := range append(calls, start(accept)) {
		opError := requireOpError(t, await(t, done), "accept")
		require.ErrorIs(t, opError, net.ErrClosed)
		assert.Equal(t, l.Addr(), opError.Addr)
	}
	require.ErrorIs(t, requireOpError(t, l.Close(), "close"), net.ErrClosed)
}

func listenerCloseFreesThePortAndSparesConns(t *testing.T, n way) {
	first := n.Listener(t)
	oldClient, oldServer := n.Connect(t, first)
	require.NoError(t, first.Close())
	_, err := n.Dial(t.Context(), "tcp", first.Addr().String())
	require.ErrorIs(t, err, syscall.ECONNREFUSED)

	// The new connection gets its transport only if the doors were freed too.
	second, err := n.Listen("tcp", first.Addr().String())
	require.NoError(t, err)
	defer second.Close()
	client, server := n.Connect(t, second)
	requireHealthy(t, n, client, server)
	requireHealthy(t, n, oldClient, oldServer)
}

func listenerCloseEndsUnacceptedConns(t *testing.T, n way) {
	l := n.Listener(t)
	dialed, err := n.Dial(t.Context(), "tcp", l.Addr().String())
	client := n.Adopt(t, dialed, err)
	require.NoError(t, await(t, start(l.Close)))
	requireEnded(t, await(t, start(func() error { return readByte(client) })))
}

// requireEnded requires that a Read found its peer gone, one way or the other.
func requireEnded(t *testing.T, err error) {
	t.Helper()
	require.True(t, errors.Is(err, io.EOF) || errors.Is(err, syscall.ECONNRESET), "got %v", err)
}

// The leak check around each rule finds whatever the collector leaves behind.
func droppedConnIsCollected(t *testing.T, n way) {
	l := n.Listener(t)
	// Nothing but the result refers to either end once this returns.
	keepOneEnd := func(keepClient bool) net.Conn {
		client, err := n.Dial(t.Context(), "tcp", l.Addr().String())
		require.NoError(t, err)
		server, err := l.Accept()
		require.NoError(t, err)
		require.NoError(t, n.prepare(client, server))
		requireHealthy(t, n, client, server)
		if keepClient {
			return client
		}
		return server
	}

	for _, keepClient := range []bool{true, false} {
		kept := keepOneEnd(keepClient)
		err := os.ErrDeadlineExceeded
		for begin := time.Now(); errors.Is(err, os.ErrDeadlineExceeded) && time.Since(begin) < testnet.Patience; {
			runtime.GC()
			require.NoError(t, kept.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
			err = readByte(kept)
		}
		require.NoError(t, kept.Close())
		requireEnded(t, err)
	}
}

func droppedListenerIsCollected(t *testing.T, n way) {
	l, err := n.Listen("tcp", netip.AddrPortFrom(n.Host, 0).String())
	require.NoError(t, err)
	requirePortIsFreed(t, n, l.Addr().String())
}

// requirePortIsFreed collects garbage until the address, and its doors, can be had again.
func requirePortIsFreed(t *testing.T, n way, address string) {
	t.Helper()
	var l net.Listener
	require.NoError(t, until("the port is still taken", func() (done bool, err error) {
		runtime.GC()
		l, err = n.Listen("tcp", address)
		return err == nil, nil
	}))
	defer l.Close()
	n.Connect(t, l)
}
