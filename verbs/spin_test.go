package verbs_test

import (
	"context"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/verbs"
)

func TestRDMASpinEndsAtACompletionACancelOrClose(t *testing.T) {
	b := newBench(t)
	client, server := b.connect()
	ctx, batch := b.ctx(), make([]verbs.Completion, 2)
	message := client.mem[:copy(client.mem, seeded(1, 100))]
	client.sends.Set(0, verbs.SendRequest{
		Op: verbs.OpWrite, Flags: verbs.SendSignaled, Data: message, Key: client.region.LocalKey(),
		RemoteAddr: server.region.RemoteAddr(), RemoteKey: server.region.RemoteKey(),
	})
	const runs = 40
	completed := 0
	allocations := testing.AllocsPerRun(runs, func() {
		if _, err := client.pair.PostSends(client.sends, 1); err == nil {
			if n, err := client.queue.Spin(ctx, batch); err == nil && batch[0].Err() == nil {
				completed += n
			}
		}
	})
	require.Equal(t, runs+1, completed) // with the warm-up
	assert.Equal(t, message, server.mem[:len(message)])
	if !raceDetector {
		assert.Zero(t, allocations)
	}

	_, err := client.queue.Spin(ctx, nil)
	assert.ErrorIs(t, err, syscall.EINVAL)
	cancelled, cancel := context.WithCancel(ctx)
	go cancel()
	_, err = client.queue.Spin(cancelled, batch)
	assert.ErrorIs(t, err, context.Canceled)
	go client.queue.Close()
	_, err = client.queue.Spin(ctx, batch)
	assert.ErrorIs(t, err, verbs.ErrClosed)
}
