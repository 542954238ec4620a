package sim

import (
	"cmp"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/link/rc"
)

type completion struct {
	rc.Completion
	retires uint64 // Sent only: the number of the request
}

func (q *queuePair) complete(c completion) {
	if len(q.completions) == 0 {
		q.device.ready = append(q.device.ready, q)
	}
	q.completions = append(q.completions, c)
	q.arm()
}

// arm sees to it that completions are handled, no sooner than was promised.
func (q *queuePair) arm() {
	n := q.net
	switch {
	case len(q.completions) == 0 || q.polling > 0 || q.interrupted || q.state == destroyed:
	case q.waiting > 0:
		q.interrupted = true
		n.later(func() {
			if q.interrupted = false; q.polling == 0 && q.waiting > 0 {
				q.reap()
			} else {
				q.arm()
			}
		})
	case q.lazy == nil:
		var timer *time.Timer
		timer = time.AfterFunc(cmp.Or(n.config.Laziness, time.Millisecond), func() {
			n.mu.Lock()
			defer n.mu.Unlock()
			if q.lazy != timer {
				return
			}
			q.lazy = nil
			for q.polling == 0 && q.canReap() {
				q.reap()
			}
		})
		q.lazy = timer
	}
}

func (q *queuePair) canReap() bool {
	return len(q.completions) > 0 && !q.reaping && q.state != destroyed
}

// reap handles some completions, unless another goroutine is doing so.
func (q *queuePair) reap() {
	if q.canReap() {
		q.handBatch()
		q.arm()
	}
}

// handBatch polls the oldest completions, or all, and calls the handler. Only
// now do their requests leave the queues.
func (q *queuePair) handBatch() {
	n, count := q.net, len(q.completions)
	if n.oneIn(4) {
		count = 1 + n.random.IntN(count)
	}
	batch := make([]rc.Completion, count)
	for i, c := range q.completions[:count] {
		if batch[i] = c.Completion; c.Event == rc.Sent {
			q.sendsRetired = c.retires
		} else {
			q.unpolled--
		}
	}
	if q.completions = q.completions[count:]; len(q.completions) == 0 {
		q.device.ready = slices.DeleteFunc(q.device.ready, func(other *queuePair) bool { return other == q })
		if q.lazy != nil {
			q.lazy.Stop()
			q.lazy = nil
		}
	}
	q.reaping = true
	n.unlocked(func() { q.handler.Complete(batch) })
	clear(batch) // it was valid during the call only
	q.reaping = false
	n.changed.Broadcast()
}

// report calls Fail, once or twice, without regard to waiting completions.
func (q *queuePair) report(err error) {
	n := q.net
	q.settle(err)
	call := func() {
		if q.handler != nil && q.state != destroyed {
			q.failing++
			n.unlocked(func() { q.handler.Fail(err) })
			q.failing--
			n.changed.Broadcast()
		}
	}
	n.later(call)
	if n.oneIn(4) {
		n.later(call)
	}
}

func (q *queuePair) Poll() {
	n := q.net
	n.mu.Lock()
	defer n.mu.Unlock()
	if !q.hasQueues("Poll") {
		return
	}
	q.reap()
	if ready := q.device.ready; len(ready) > 0 && n.oneIn(4) {
		ready[n.random.IntN(len(ready))].reap()
	}
}

func (q *queuePair) Polling(on bool) {
	q.net.mu.Lock()
	defer q.net.mu.Unlock()
	q.bracket("Polling", &q.polling, on)
	if !on && q.net.oneIn(2) {
		q.reap() // a provider arms and polls once more
	}
}

func (q *queuePair) Waiting(on bool) {
	q.net.mu.Lock()
	defer q.net.mu.Unlock()
	q.bracket("Waiting", &q.waiting, on)
}

func (q *queuePair) bracket(call string, open *int, on bool) {
	n := q.net
	switch {
	case !q.hasQueues(call):
	case on:
		*open++
		n.brackets++
	case *open == 0:
		_ = q.violate(Unbalanced, "%s(false) without %[1]s(true)", call)
	default:
		*open--
		n.brackets--
		n.changed.Broadcast()
	}
	q.arm()
}

func (q *queuePair) hasQueues(call string) bool {
	if q.handler == nil {
		_ = q.violate(WrongState, "%s before Create", call)
	}
	return q.handler != nil
}
