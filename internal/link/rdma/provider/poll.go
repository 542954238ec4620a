package provider

import (
	"errors"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

func (qp *queuePair) Poll() {
	if q := qp.queue; q != nil && q.mu.TryLock() {
		q.pollLocked()
		q.mu.Unlock()
	}
}

// poll handles one batch, and reports whether more may be ready.
func (q *queue) poll() bool {
	q.mu.Lock()
	defer q.mu.Unlock()
	return q.pollLocked()
}

// drain handles all that was in the queue when it was called. It reports
// whether it stopped short of what has come since.
func (q *queue) drain() bool {
	for left := q.native.Entries(); left > 0; left -= pollBatch {
		if !q.poll() {
			return false
		}
	}
	return true
}

func (q *queue) pollLocked() bool {
	q.counters.nativeCalls.Add(1)
	n, err := q.native.Poll(q.polled[:])
	if err != nil && !errors.Is(err, verbs.ErrClosed) && !q.broken.Load() {
		q.failLocked(reason.Wrap(reason.PathFailed, "polling", err))
	}
	if n > 0 {
		q.counters.completions.Add(uint64(n))
		q.deliver(q.polled[:n])
	}
	return n == pollBatch
}

// deliver makes one call for each run of completions that have the same handler.
func (q *queue) deliver(polled []verbs.Completion) {
	var current *occupant
	batch := q.batch[:0]
	for i := range polled {
		c := &polled[i]
		s, send := splitRequestID(c.ID())
		o := q.occupant(s)
		if o == nil {
			continue
		}
		succeeded := c.Status() == verbs.StatusSuccess
		if len(batch) > 0 && (o != current || !succeeded) {
			current.handler.Complete(batch)
			batch = batch[:0]
		}
		current = o
		if succeeded {
			batch = append(batch, translate(c, send))
		} else {
			o.pair.requestFailed(c.Status())
		}
	}
	if len(batch) > 0 {
		current.handler.Complete(batch)
	}
}

// requestFailed ignores flushes during set-up. On a rejection librdmacm stops
// the queue pair before it returns the event, which has the real reason.
func (qp *queuePair) requestFailed(status verbs.Status) {
	if qp.hasFailed() || status == verbs.StatusFlushed && !qp.established.Load() {
		return
	}
	qp.fail(reason.New(reason.PathFailed, "a request on "+qp.deviceName+" failed: "+status.String()))
}

func translate(c *verbs.Completion, send rc.SendID) rc.Completion {
	switch c.Kind() {
	case verbs.CompletedReceive:
		return rc.Completion{Event: rc.Message, Length: c.Length()}
	case verbs.CompletedRemoteWrite:
		immediate, _ := c.Immediate()
		return rc.Completion{Event: rc.Immediate, Immediate: immediate}
	default:
		return rc.Completion{Event: rc.Sent, ID: send}
	}
}
