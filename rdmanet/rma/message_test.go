package rma_test

import (
	"bytes"
	"context"
	"math/rand/v2"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

func receive(t *testing.T, e *rma.Endpoint, tag rma.Tag, mask rma.Mask, room int) (rma.Tag, []byte) {
	t.Helper()
	var r rma.Request
	buf := make([]byte, room)
	require.NoError(t, e.Receive(tag, mask, buf, &r))
	require.NoError(t, r.Wait(patient(t)))
	tag, n := r.Message()
	return tag, buf[:n]
}

func testMessagesKeepTheirOrder(t *testing.T, n testnet.Network) {
	ctx, random := patient(t), rand.New(rand.NewPCG(5, 6))
	messages := [][]byte{{}, payload(1, rma.MaxActiveMessage), payload(2, rma.MaxActiveMessage+1), payload(3, 1<<20)}
	for i := range scaled(500) {
		messages = append(messages, payload(i, random.IntN(1<<random.IntN(19))))
	}
	a, b := pair(t, n, nil)
	for i, m := range messages {
		require.NoError(t, a.Send(rma.Tag(i), m, nil))
		require.NoError(t, b.Send(rma.Tag(i), m, nil))
	}
	for i, want := range messages {
		for _, e := range []*rma.Endpoint{a, b} {
			tag, got := receive(t, e, 0, rma.AnyTag, len(want)+i%2)
			require.Equal(t, rma.Tag(i), tag)
			require.True(t, bytes.Equal(want, got), "message %d", i)
		}
	}
	require.NoError(t, a.Flush(ctx))
	require.NoError(t, b.Flush(ctx))
}

func testMasksTruncationAndCancel(t *testing.T, n testnet.Network) {
	ctx := patient(t)
	a, b := pair(t, n, nil)
	var r rma.Request
	require.NoError(t, b.Receive(0x99, rma.ExactTag, nil, &r))
	assert.ErrorIs(t, b.Receive(0, rma.AnyTag, nil, &r), rma.ErrInFlight)
	for i, tag := range []rma.Tag{0x11, 0x21, 0x12, 0x22} {
		require.NoError(t, a.Send(tag, payload(i, 10), nil))
	}
	for _, c := range []struct {
		tag  rma.Tag
		mask rma.Mask
		want rma.Tag
		seed int
	}{{0x22, rma.ExactTag, 0x22, 3}, {0x2f, 0xf0, 0x21, 1}, {0x10, 0xf0, 0x11, 0}, {0x77, rma.AnyTag, 0x12, 2}} {
		tag, got := receive(t, b, c.tag, c.mask, 10)
		assert.Equal(t, c.want, tag)
		assert.Equal(t, payload(c.seed, 10), got)
	}
	brief, cancel := context.WithTimeout(ctx, time.Millisecond)
	defer cancel()
	assert.ErrorIs(t, r.Wait(brief), context.DeadlineExceeded)
	assert.True(t, r.Cancel())
	assert.ErrorIs(t, r.Wait(ctx), rma.ErrCanceled)
	assert.False(t, r.Cancel())

	for _, size := range []int{100, 100_000} {
		for _, room := range []int{0, 99} {
			buf := make([]byte, room)
			require.NoError(t, a.Send(0x99, payload(size, size), nil))
			require.NoError(t, b.Receive(0, rma.AnyTag, buf, &r))
			assert.ErrorIs(t, r.Wait(ctx), rma.ErrTruncated)
			_, length := r.Message()
			assert.Equal(t, size, length)
			assert.Equal(t, payload(size, room), buf)
			require.NoError(t, a.Flush(ctx))
		}
	}
}

func testUnmatchedMessagesPushBack(t *testing.T, n testnet.Network) {
	const size, count = 16_000, 100
	ctx := patient(t)
	a, b := pair(t, n, nil)
	sends := make([]rma.Request, count)
	for i := range sends {
		require.NoError(t, a.Send(7, payload(i, size), &sends[i]))
	}
	// An access gets past the messages that wait.
	key := expose(t, b, allocate(t, 8), rma.Write|rma.Guarded)
	require.NoError(t, a.Put(key.At(0), payload(0, 8), nil))
	require.NoError(t, a.Flush(ctx))
	require.NoError(t, sends[60].Wait(ctx))
	assert.False(t, sends[1<<20/size+1].Done())
	for i := range sends {
		_, got := receive(t, b, 7, rma.ExactTag, size)
		require.True(t, bytes.Equal(payload(i, size), got))
		require.NoError(t, sends[i].Wait(ctx))
	}
}

func testLargeMessageFromARegion(t *testing.T, n testnet.Network) {
	const size = 700_001
	a, b := pair(t, n, nil)
	region := allocate(t, size+3)
	expose(t, a, region, rma.Read)
	before := streamed(n)
	require.NoError(t, a.Send(1, append(region.Bytes()[3:3], payload(1, size)...), nil))
	_, got := receive(t, b, 1, rma.ExactTag, size)
	require.NoError(t, a.Flush(patient(t)))
	assert.True(t, bytes.Equal(payload(1, size), got))
	if direct(n) {
		assert.Less(t, streamed(n)-before, uint64(1000), "the message went through the ring")
	}
}

func testActiveMessages(t *testing.T, n testnet.Network) {
	ctx, count := patient(t), scaled(1000)
	var handled sync.WaitGroup
	handled.Add(2 * count)
	next := 0
	a, _ := pair(t, n, &rma.Config{Handlers: map[rma.HandlerID]rma.Handler{
		1: func(e *rma.Endpoint, m []byte) {
			assert.NoError(t, e.SendActive(200, m, nil))
			assert.NoError(t, e.Flush(ctx))
			handled.Done()
		},
		200: func(_ *rma.Endpoint, m []byte) {
			assert.True(t, bytes.Equal(payload(next, next*97%rma.MaxActiveMessage), m), "message %d", next)
			next++
			handled.Done()
		},
	}})
	for i := range count {
		require.NoError(t, a.SendActive(1, payload(i, i*97%rma.MaxActiveMessage), nil))
	}
	assert.ErrorIs(t, a.SendActive(2, nil, nil), rma.ErrNoHandler)
	assert.ErrorIs(t, a.SendActive(1, make([]byte, rma.MaxActiveMessage+1), nil), rma.ErrOutOfRange)
	handled.Wait()
}

func testFreedRoomComesBack(t *testing.T, n testnet.Network) {
	const early, unmatched = 7, 58 // too few for a batch of credit, and too many without it
	a, b := pair(t, n, nil)
	message := payload(1, rma.MaxActiveMessage)
	for range early {
		require.NoError(t, a.Send(1, message, nil))
		receive(t, b, 1, rma.ExactTag, len(message))
	}
	for range unmatched {
		require.NoError(t, a.Send(1, message, nil))
	}
	require.NoError(t, a.Send(2, message[:1], nil))
	_, got := receive(t, b, 2, rma.ExactTag, 1)
	assert.Equal(t, message[:1], got)
}

func testDeadOfferBlocksNothing(t *testing.T, n testnet.Network) {
	const size = 100_000
	ctx := patient(t)
	a, b := pair(t, n, nil)
	var r rma.Request
	require.NoError(t, a.Send(1, payload(1, size), nil))
	require.NoError(t, a.Send(1, payload(2, 3), &r))
	require.NoError(t, r.Wait(ctx))
	require.NoError(t, a.Close())
	await(t, b.Done())

	require.NoError(t, b.Receive(1, rma.ExactTag, make([]byte, size), &r))
	assert.ErrorIs(t, r.Wait(ctx), rma.ErrPeerLost)
	_, got := receive(t, b, 1, rma.ExactTag, size)
	assert.Equal(t, payload(2, 3), got)
	assert.ErrorIs(t, b.Receive(0, rma.AnyTag, nil, &r), rma.ErrPeerLost)
}
