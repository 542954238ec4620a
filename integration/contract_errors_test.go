package integration

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

func endOfStreamFollowsEveryByte(t *testing.T, n way) {
	for _, size := range []int{0, 1, 30 * kib} {
		client, server := pair(t, n)
		payload := testnet.Payload{Seed: 10, Size: size}
		require.NoError(t, payload.Send(client))
		require.NoError(t, client.Close())
		time.Sleep(20 * time.Millisecond) // The lifeline's end arrives before the first Read.

		require.NoError(t, payload.VerifyAll(server))
		assert.Same(t, io.EOF, readByte(server), "the end is lasting")
	}
}

// abort cuts a stream short in the middle of a Write, reads what is left of it,
// and returns the reading end and the error that ended the stream.
func abort(t *testing.T, n way) (net.Conn, error) {
	t.Helper()
	client, server := pair(t, n)
	saturate(t, client)
	require.NoError(t, client.SetLinger(0))
	require.NoError(t, client.Close())

	got, err := io.ReadAll(server)
	assert.True(t, bytes.HasPrefix(floodBytes(), got), "the %d bytes before the reset are wrong", len(got))
	return server, err
}

func abortedStreamEndsInAReset(t *testing.T, n way) {
	_, err := abort(t, n)
	require.ErrorIs(t, requireOpError(t, err, "read"), syscall.ECONNRESET)
}

func resetIsLasting(t *testing.T, n way) {
	server, err := abort(t, n)
	for range 3 {
		require.ErrorIs(t, err, syscall.ECONNRESET)
		err = readByte(server)
	}
}

func writeToAClosedPeerFails(t *testing.T, n way) {
	for _, blocked := range []bool{false, true} {
		client, server := pair(t, n)
		if !blocked {
			require.NoError(t, server.Close())
		}
		writing := start(func() error { return flood.Send(client) })
		if blocked {
			requireBlocked(t, writing)
			require.NoError(t, server.Close())
		}
		requireBrokenPipe(t, errors.Unwrap(await(t, writing)))
		requireBrokenPipe(t, write(client, []byte("again")))
	}
}

func requireBrokenPipe(t *testing.T, err error) {
	t.Helper()
	_ = requireOpError(t, err, "write")
	require.True(t, errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET), "got %v", err)
}

func requireTimeout(t *testing.T, err error, op string) *net.OpError {
	t.Helper()
	opError := requireOpError(t, err, op)
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.True(t, opError.Timeout(), "Timeout of %v", err)
	require.True(t, opError.Temporary(), "crypto/tls takes %v for permanent", err)
	return opError
}

func deadlineErrorsAreTemporaryTimeouts(t *testing.T, n way) {
	client, _ := pair(t, n)
	require.NoError(t, client.SetDeadline(time.Now().Add(20*time.Millisecond)))
	for _, opError := range []*net.OpError{
		requireTimeout(t, readByte(client), "read"),
		requireTimeout(t, write(client, floodBytes()), "write"),
	} {
		assert.Equal(t, client.LocalAddr(), opError.Source)
		assert.Equal(t, client.RemoteAddr(), opError.Addr)
	}
}

func callsAfterCloseFailWithErrClosed(t *testing.T, n way) {
	client, server := pair(t, n)
	require.NoError(t, write(server, []byte("never read")))
	require.NoError(t, client.Close())

	_, readFromErr := client.ReadFrom(bytes.NewReader([]byte("late")))
	_, writeToErr := client.WriteTo(io.Discard)
	for call, c := range map[string]struct {
		op  string
		err error
	}{
		"Read":             {"read", readByte(client)},
		"Write":            {"write", write(client, []byte("late"))},
		"ReadFrom":         {"readfrom", readFromErr},
		"WriteTo":          {"writeto", writeToErr},
		"Close":            {"close", client.Close()},
		"CloseRead":        {"close", client.CloseRead()},
		"CloseWrite":       {"close", client.CloseWrite()},
		"SetDeadline":      {"set", client.SetDeadline(longAgo)},
		"SetReadDeadline":  {"set", client.SetReadDeadline(longAgo)},
		"SetWriteDeadline": {"set", client.SetWriteDeadline(longAgo)},
		"SetKeepAlive":     {"set", client.SetKeepAlive(true)},
		"SetLinger":        {"set", client.SetLinger(0)},
		"SetNoDelay":       {"set", client.SetNoDelay(true)},
	} {
		t.Run(call, func(t *testing.T) {
			require.ErrorIs(t, requireOpError(t, c.err, c.op), net.ErrClosed)
		})
	}
}

// Connections that wait are as those in the kernel's queue, also if set-up has taken them early.
func acceptKeepsTheOrderThroughADeadline(t *testing.T, n way) {
	l := n.Listener(t).(deadlineListener)
	clients := make([]net.Conn, 9)
	for i := range clients {
		dial := n.Dial
		if i%3 == 1 {
			dial = testnet.Plain().Dial
		}
		c, err := dial(t.Context(), "tcp", l.Addr().String())
		require.NoError(t, err)
		defer c.Close()
		clients[i] = c
	}
	require.NoError(t, l.SetDeadline(longAgo))
	_ = requireTimeout(t, acceptAndClose(l), "accept")
	require.NoError(t, l.SetDeadline(time.Now().Add(testnet.Patience)))
	for i, client := range clients {
		server, err := l.Accept()
		require.NoError(t, err)
		defer server.Close()
		require.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String(), "connection %d", i)
		if exchange(t, client, server); i%3 != 1 {
			n.RequireTransport(t, client, server)
		}
	}
}

func acceptOutlastsFailingClients(t *testing.T, n way) {
	l := n.Listener(t)
	address := l.Addr().String()
	serving := start(func() error { return serveEach(l, echo) })

	silent, err := net.Dial("tcp", address)
	require.NoError(t, err)
	defer silent.Close()
	resetting, err := net.DialTCP("tcp", nil, net.TCPAddrFromAddrPort(addrPortOf(t, address)))
	require.NoError(t, err)
	require.NoError(t, errors.Join(resetting.SetLinger(0), resetting.Close()))
	// These clients give up at every stage of the set-up.
	for patience := 20 * time.Microsecond; patience < 100*time.Millisecond; patience *= 2 {
		ctx, cancel := context.WithCancel(t.Context())
		timer := time.AfterFunc(patience, cancel)
		if c, err := n.Dial(ctx, "tcp", address); err == nil {
			require.NoError(t, c.Close())
		}
		timer.Stop()
		cancel()
	}

	dialed, err := n.Dial(t.Context(), "tcp", address)
	good := n.Adopt(t, dialed, err)
	closeIfStuck(t, good, silent)
	payload := testnet.Payload{Seed: 11, Size: 20 * kib}
	require.NoError(t, duplex(good, payload, payload))
	require.NoError(t, duplex(silent, payload, payload))

	require.NoError(t, errors.Join(good.Close(), silent.Close(), l.Close()))
	require.ErrorIs(t, requireOpError(t, await(t, serving), "accept"), net.ErrClosed)
}
