//go:build go1.25

package integration

import (
	"bytes"
	"errors"
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestSynctest(t *testing.T) { onEveryWay(t, runInBubbles) }

func TestRDMASynctest(t *testing.T) { onRDMAWays(t, runInBubbles) }

func runInBubbles(t *testing.T, n way) {
	runRules(t, n, connCrossesTheEdgeOfBubbles, deadlineInABubbleTakesRealTime, connMadeInABubbleWorks, listenerIsClosedInABubble,
		rawFunctionsStayInTheBubble, copiesInABubbleKeepWhatIsNotSent)
}

func connCrossesTheEdgeOfBubbles(t *testing.T, n way) {
	client, server := pair(t, n)
	echoed := start(func() error { _, err := io.Copy(server, server); return err })
	payload := testnet.Payload{Seed: 70, Size: 2 * mib}
	for range 2 {
		synctest.Test(t, func(t *testing.T) {
			require.NoError(t, client.SetDeadline(time.Now().Add(testnet.Patience)))
			require.NoError(t, duplex(client, payload, payload))
			// A pipe's channels belong to the bubble, so a copy must call it from there.
			r, w := io.Pipe()
			fed := start(func() error { return errors.Join(payload.Send(w), w.Close()) })
			copied := start(func() error { _, err := io.Copy(client, r); return err })
			require.NoError(t, errors.Join(payload.Verify(client), <-fed, <-copied))
			parts := net.Buffers{greeting.Bytes()}
			_, err := rdmanet.WriteBuffers(client, &parts)
			require.NoError(t, errors.Join(err, greeting.Verify(client)))
			n.RequireTransport(t, client)
		})
		require.NoError(t, duplex(client, payload, payload))
	}
	synctest.Test(t, func(t *testing.T) {
		require.NoError(t, client.CloseWrite())
		require.NoError(t, testnet.Payload{}.VerifyAll(readerOf(func(p []byte) (int, error) {
			_ = server.CloseWrite()
			return client.Read(p)
		})))
		require.NoError(t, client.Close())
		require.ErrorIs(t, readByte(client), net.ErrClosed)
	})
	require.NoError(t, await(t, echoed))
}

type readerOf func([]byte) (int, error)

func (f readerOf) Read(p []byte) (int, error) { return f(p) }

func requireReadTimesOut(t *testing.T, c net.Conn) {
	require.NoError(t, c.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	require.ErrorIs(t, readByte(c), os.ErrDeadlineExceeded)
	require.NoError(t, c.SetReadDeadline(time.Time{}))
}

func deadlineInABubbleTakesRealTime(t *testing.T, n way) {
	client, server := pair(t, n)
	exchange(t, client, server)
	synctest.Test(t, func(t *testing.T) {
		began := time.Now()
		requireReadTimesOut(t, client)
		assert.Zero(t, time.Since(began), "the bubble's clock stands still meanwhile")
	})
	requireReadTimesOut(t, client)
	exchange(t, client, server)
}

// Using a channel of the bubble from outside would end the process.
func rawFunctionsStayInTheBubble(t *testing.T, n way) {
	client, server := pair(t, n)
	exchange(t, client, server)
	synctest.Test(t, func(t *testing.T) {
		raw, calls := rawOf(t, client), make(chan struct{}, 3)
		note := func(uintptr) bool { calls <- struct{}{}; return true }
		require.NoError(t, errors.Join(raw.Read(note), raw.Write(note)))
		assert.Len(t, calls, 2)
		assert.PanicsWithValue(t, "in the function", func() { _ = raw.Read(func(uintptr) bool { panic("in the function") }) })
	})
	exchange(t, client, server)
}

func copiesInABubbleKeepWhatIsNotSent(t *testing.T, n way) {
	file, err := os.Open(writeFile(t, floodBytes()))
	require.NoError(t, err)
	defer file.Close()
	for _, source := range []io.ReadSeeker{file, bytes.NewReader(floodBytes())} {
		client, server := pair(t, n)
		// The copy has begun when its deadline passes.
		ended := start(func() error { return errors.Join(readByte(server), client.SetWriteDeadline(longAgo)) })
		synctest.Test(t, func(t *testing.T) {
			sent, err := client.ReadFrom(source)
			require.ErrorIs(t, err, os.ErrDeadlineExceeded)
			offset, err := source.Seek(0, io.SeekCurrent)
			require.NoError(t, err)
			assert.Equal(t, sent, offset)
		})
		require.NoError(t, await(t, ended))
	}
}

func connMadeInABubbleWorks(t *testing.T, n way) {
	outer := n.Listener(t)
	synctest.Test(t, func(t *testing.T) {
		for _, l := range []net.Listener{outer, n.Listener(t)} {
			client, err := n.Dial(t.Context(), "tcp", l.Addr().String())
			require.NoError(t, err)
			server, err := l.Accept()
			require.NoError(t, err)
			require.NoError(t, errors.Join(greeting.Send(client), greeting.Verify(server)))
			requireReadTimesOut(t, client)
			require.NoError(t, errors.Join(client.Close(), server.Close()))
		}
	})
	n.Connect(t, outer)
}

func listenerIsClosedInABubble(t *testing.T, n way) {
	l := n.Listener(t)
	client, server := n.Connect(t, l)
	synctest.Test(t, func(t *testing.T) {
		require.NoError(t, errors.Join(client.Close(), server.Close(), l.Close()))
	})
	n.Pair(t)
}
