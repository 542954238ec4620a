// Package spin decides how long a blocked call polls before it sleeps.
package spin

import (
	"runtime"
	"time"
)

// Waiter holds what the calls on one side of a connection have learnt.
type Waiter struct {
	limit time.Duration
}

// NewWaiter returns a waiter that polls for limit at most.
func NewWaiter(limit time.Duration) Waiter { return Waiter{limit: limit} }

// Poller is what a Waiter polls.
type Poller interface {
	// Polling brackets the calls to Ready.
	Polling(on bool)
	// Ready reports whether the wait is over.
	Ready() bool
}

// Spin polls p and reports whether it became ready.
func (w *Waiter) Spin(p Poller) bool {
	if w.limit == 0 {
		return false
	}
	p.Polling(true)
	defer p.Polling(false)
	for start := time.Now(); time.Since(start) < w.limit; runtime.Gosched() {
		if p.Ready() {
			return true
		}
	}
	return false
}
