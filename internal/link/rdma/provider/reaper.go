package provider

import (
	"errors"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// rest is how long the reaper leaves a queue to callers that have been polling.
const rest = time.Millisecond

var longAgo = time.Unix(1, 0)

// watch decides whether a queue needs interrupts.
//
// The reaper always sleeps on the queue's channel. Normally the queue is armed
// and the sleep has no deadline. While callers poll, or have just done so, the
// reaper leaves it unarmed and looks after each rest. If somebody waits and
// nobody polls it must be armed: whoever brings that state about sees to it.
// Each party writes its own field before it reads the others', so of two that
// race, one notices.
type watch struct {
	pollers, waiters atomic.Int32
	polled           atomic.Bool // since the reaper last looked
	armed            atomic.Bool // a notification will come, or is being read
}

func (w *watch) unattended() bool {
	return w.waiters.Load() > 0 && w.pollers.Load() == 0 && !w.armed.Load()
}

func (qp *queuePair) Polling(on bool) {
	q := qp.queue
	switch {
	case q == nil:
	case on:
		q.watch.pollers.Add(1)
		if !q.watch.polled.Load() {
			q.watch.polled.Store(true)
		}
	default:
		q.watch.pollers.Add(-1)
		// Arming here is cheaper than waking the reaper to do it.
		if q.watch.unattended() && q.arm() && q.poll() {
			q.rouse()
		}
	}
}

func (qp *queuePair) Waiting(on bool) {
	q := qp.queue
	switch {
	case q == nil:
	case on:
		q.watch.waiters.Add(1)
		if q.watch.unattended() {
			q.rouse()
		}
	default:
		q.watch.waiters.Add(-1)
	}
}

// rouse makes the reaper look again.
func (q *queue) rouse() { _ = q.channel.SetDeadline(longAgo) }

// arm reports whether it armed the queue, in which case the caller must poll.
func (q *queue) arm() bool {
	if q.watch.armed.Swap(true) {
		return false
	}
	q.counters.nativeCalls.Add(1)
	if err := q.native.Arm(); err != nil && !errors.Is(err, verbs.ErrClosed) {
		q.fail(reason.Wrap(reason.PathFailed, "asking for a notification", err))
	}
	return true
}

// reap handles the completions that no caller polls for, until the queue closes.
func (q *queue) reap() {
	for w := &q.watch; ; q.counters.wakeUps.Add(1) {
		resting := w.polled.Swap(false) || w.pollers.Load() > 0
		var deadline time.Time
		if resting {
			deadline = time.Now().Add(rest)
		}
		// This may undo a rouse, whose cause the next lines then see.
		_ = q.channel.SetDeadline(deadline)
		if !resting || w.unattended() {
			q.arm()
		}
		for q.drain() {
			runtime.Gosched()
		}
		switch _, err := q.channel.Next(); {
		case err == nil:
			q.counters.nativeCalls.Add(1)
			w.armed.Store(false)
		case errors.Is(err, os.ErrDeadlineExceeded):
		case errors.Is(err, verbs.ErrClosed):
			return
		default:
			q.fail(reason.Wrap(reason.PathFailed, "waiting for a notification", err))
			return
		}
	}
}
