package spin

import (
	"sync/atomic"
	"time"
)

// Among many busy connections, one that has gone to sleep waits long because the
// others poll, and so would never learn that polling pays. While it does pay for
// somebody in the process, active sleepers are therefore readmitted, one at a time.
const (
	recently   = 2 * time.Millisecond
	activeWait = 5 * time.Millisecond // the longest wait of an active sleeper
	// readmissionCredit is in multiples of the limit. A sleeper is readmitted no
	// sooner than the one before could have spent it, so those that fail cost one
	// core at most.
	readmissionCredit = 4
)

var (
	lastPaid     atomic.Int64 // a time since epoch
	readmissions gate
)

func notePaying(at time.Duration) {
	if at-time.Duration(lastPaid.Load()) > recently/4 {
		lastPaid.Store(int64(at))
	}
}

// readmit returns the credit for a sleeper that has waited so long, which may be none.
func readmit(at, waited, limit time.Duration) time.Duration {
	credit := readmissionCredit * limit
	if waited > activeWait || at-time.Duration(lastPaid.Load()) > recently || !readmissions.pass(at, credit) {
		return 0
	}
	return credit
}
