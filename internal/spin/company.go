package spin

import (
	"sync/atomic"
	"time"
)

// Among many busy connections, one that has gone to sleep waits long because the
// others poll, and so would never learn that polling pays. While it does pay for
// somebody in the process, active sleepers are therefore let back in, one at a time.
const (
	recently   = 2 * time.Millisecond
	activeWait = 5 * time.Millisecond // the longest wait of an active sleeper
	// joinCredit is in multiples of the limit. A joiner comes no sooner than the
	// one before could have spent it, so those that fail cost one core at most.
	joinCredit = 4
)

var (
	lastPaid atomic.Int64 // a time since epoch
	joiners  gate
)

func notePaying(at time.Duration) {
	if at-time.Duration(lastPaid.Load()) > recently/4 {
		lastPaid.Store(int64(at))
	}
}

// join returns the credit for a sleeper that has waited so long, which may be none.
func join(at, waited, limit time.Duration) time.Duration {
	credit := joinCredit * limit
	if waited > activeWait || at-time.Duration(lastPaid.Load()) > recently || !joiners.pass(at, credit) {
		return 0
	}
	return credit
}
