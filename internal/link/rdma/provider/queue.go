package provider

import (
	"math/bits"
	"os"
	"sync"
	"sync/atomic"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/verbs"
)

// The sizes of completion queues. Cards keep one entry spare, round up to a
// power of two, and lock that much and a doorbell page.
const (
	entrySize = 64 // bytes

	// A device's first queue serves 7 connections. Each further one is twice
	// as large, up to 127 connections.
	firstQueueBits   = 10
	largestQueueBits = 14
	// queueShare is the part of the budget that a queue takes at most, unless
	// its first queue pair needs more.
	queueShare = 64

	pollBatch = 32
)

// queue is a completion queue that queue pairs share. Each has room reserved
// for all its requests, so the queue cannot overrun.
type queue struct {
	provider *Provider
	native   *verbs.CompletionQueue
	channel  *verbs.CompletionChannel
	pinned   settings.Size
	reserved int // entries; under the device's lock
	broken   atomic.Bool
	counters counters
	watch    watch

	mu     sync.Mutex // held while polling, and so while handlers run
	seats  []occupant
	vacant []seatIndex
	polled [pollBatch]verbs.Completion
	batch  [pollBatch]rc.Completion
}

// openQueue opens a queue for at least need entries, on a device that has
// others already. It settles for a smaller one than it would like.
func openQueue(p *Provider, context *verbs.Context, need, others, vector int) (*queue, error) {
	channel, err := context.NewCompletionChannel()
	if err != nil {
		return nil, explain("making a completion channel", err, reason.SetupFailed)
	}
	q := &queue{provider: p, channel: channel}
	_, limit := p.budget.Usage()
	least := bits.Len(uint(need))
	share := bits.Len64(uint64(limit/queueShare/entrySize)) - 1
	for size := max(least, min(firstQueueBits+others, largestQueueBits, share)); size >= least; size-- {
		if err = q.allocate(context, 1<<size, vector); err == nil {
			p.tally.add(&q.counters)
			go q.reap()
			return q, nil
		}
	}
	_ = channel.Close()
	return nil, err
}

func (q *queue) allocate(context *verbs.Context, size, vector int) (err error) {
	q.pinned = settings.Size(max(size*entrySize, os.Getpagesize()) + os.Getpagesize())
	if err := q.provider.budget.Take(q.pinned); err != nil {
		return err
	}
	q.native, err = context.NewCompletionQueue(verbs.CompletionQueueConfig{Entries: size - 1, Channel: q.channel, Vector: vector})
	if err != nil {
		q.provider.budget.Return(q.pinned)
		return explainPinning("making a completion queue", err)
	}
	return nil
}

func (q *queue) close() {
	_ = q.channel.Close() // which ends the reaper
	q.mu.Lock()
	_ = q.native.Close()
	q.mu.Unlock()
	q.provider.budget.Return(q.pinned)
	q.provider.tally.retire(&q.counters)
}

// fail fails all the queue's queue pairs, and keeps new ones away.
func (q *queue) fail(err error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.failLocked(err)
}

func (q *queue) failLocked(err error) {
	q.broken.Store(true)
	for _, o := range q.seats {
		if o.pair != nil {
			o.pair.fail(err)
		}
	}
}
