package conn

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/atomics"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/spin"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// flags are all that can keep a call off the fast path, in one word.
type flags uint32

const (
	closed   flags = 1 << iota // by Close
	expired                    // the deadline has passed
	shut                       // by CloseRead or CloseWrite
	broken                     // writing: the stream has been reset
	gone                       // writing: Close has let go of the socket
	hasAhead                   // reading: a raw read has left bytes or an error
	lending                    // reading: a copy is writing from the ring, which is its own without the turn

	// These three are lowered by whoever acts on them.
	changed    // the path state, a lease or the member has changed
	inputReady // reading: the lifeline has input, or has ended
	clockFired // writing: the stall clock's time is up
)

// half is what the reading and the writing side have in common: flags, a deadline, and
// a way to wait for the peer.
type half struct {
	flags         atomic.Uint32
	parked        atomic.Bool
	choresDue     atomic.Bool                    // for whoever gives up the turn, or finds it free
	counts        [transport.Count]atomic.Uint64 // bytes so far, for statistics
	overflowCount atomic.Uint64                  // those that have overflowed are only here

	// The turn guards these.
	lease      *lease      // of the run in progress
	start      ringbuf.Pos // of that run
	overflowed *lease      // of the last run, if the bytes since may have overflowed
	waker      link.Waker
	spinner    spin.Waiter
	meter      meter
	watcher    *sock.Watcher // reading: armed before a sleep on a ring
	seen       flags
	counter    link.Counter
	until      ringbuf.Pos

	deadlineMu     sync.Mutex
	deadline       time.Time
	timer          *time.Timer
	onSocket       bool // calls block in the lifeline, so the deadline belongs there too
	socketDeadline func(time.Time) error
}

func (h *half) init(spinFor time.Duration, socketDeadline func(time.Time) error) {
	h.spinner, h.socketDeadline, h.onSocket = spin.NewWaiter(spinFor), socketDeadline, true
}

func (h *half) load() flags      { return flags(h.flags.Load()) }
func (h *half) has(f flags) bool { return h.load()&f != 0 }

// raise sets flags, wakes a sleeping call, and reports whether they are new.
// It stores before it looks for a sleeper, and park does the reverse.
func (h *half) raise(f flags) bool {
	old := flags(atomics.OrUint32(&h.flags, uint32(f)))
	h.wake()
	return old&f != f
}

func (h *half) wake() {
	if h.parked.Load() {
		h.waker.Wake()
	}
}

func (h *half) lower(f flags) { h.flags.And(^uint32(f)) }

// notify tells the call in progress of a change, and makes the chores due. That call acts only
// on what concerns itself. The caller has the turn, or tries for it next.
func (h *half) notify() {
	h.raise(changed) // first, so that it is never left raised with no chores to lower it
	h.choresDue.Store(true)
}

// beginChores takes on all changes so far. The caller has the turn.
func (h *half) beginChores() {
	h.choresDue.Store(false)
	h.lower(changed)
}

// interruption returns the error of a call that must not go on, whatever has arrived.
func (f flags) interruption() error {
	switch {
	case f&closed != 0:
		return net.ErrClosed
	case f&expired != 0:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// park calls sleep unless the flags are no longer the ones seen. Raising one wakes waker.
func (h *half) park(seen flags, sleep func()) {
	if h.waker.C == nil {
		h.waker = link.NewWaker()
	}
	h.parked.Store(true)
	if h.load() == seen {
		sleep()
	}
	h.parked.Store(false)
}

// pause returns when the flags are no longer the ones seen, when timeout fires, which
// may be nil, or for no reason. It reports whether it was the timeout.
func (h *half) pause(seen flags, timeout <-chan time.Time) (timedOut bool) {
	h.park(seen, func() {
		select {
		case <-h.waker.C:
		case <-timeout:
			timedOut = true
		}
	})
	return timedOut
}

// wait returns when a counter of the run's link has reached until, when the flags are
// no longer the ones seen, or for no reason.
func (h *half) wait(seen flags, c link.Counter, until ringbuf.Pos) {
	h.seen, h.counter, h.until = seen, c, until
	if h.lease.Direct() {
		h.spinner.Wait(h)
	} else {
		h.spinner.WaitOnDevice(h)
	}
}

// Park implements spin.Poller.
func (h *half) Park() {
	h.park(h.seen, func() {
		if h.watcher != nil {
			h.watcher.Arm()
		}
		h.lease.Sleep(h.counter, h.until, &h.waker)
	})
}

// Ready implements spin.Poller.
func (h *half) Ready(n int) bool {
	for driver, cost := h.lease.Driver, h.lease.PollCost; n > 0; n -= cost {
		if driver.Poll(h.counter) >= h.until || h.load() != h.seen {
			return true
		}
	}
	return false
}

// Polling implements spin.Poller.
func (h *half) Polling(on bool) { h.lease.Polling(on) }

func (h *half) setDeadline(t time.Time) error {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if h.has(closed) {
		return net.ErrClosed
	}
	if h.timer != nil && !h.deadline.IsZero() {
		h.timer.Stop()
	}
	h.deadline = t
	h.applyDeadline()
	if h.onSocket {
		_ = h.socketDeadline(t)
	}
	return nil
}

// applyDeadline brings the flag and the timer in line with the deadline. Since
// it looks at the clock, a timer that fires for an older deadline is harmless.
func (h *half) applyDeadline() {
	if !h.deadline.IsZero() {
		left := time.Until(h.deadline)
		if left <= 0 {
			h.raise(expired)
			return
		}
		if h.timer == nil {
			h.timer = time.AfterFunc(left, h.timerFired)
		} else {
			h.timer.Reset(left)
		}
	}
	if h.has(expired) {
		h.lower(expired)
	}
}

// timeLeft returns the time until the deadline, if there is one.
func (h *half) timeLeft() (left time.Duration, ok bool) {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if h.deadline.IsZero() {
		return 0, false
	}
	return time.Until(h.deadline), true
}

// shortened limits a wait that TCP would not make to a quarter of that time.
func (h *half) shortened(wait time.Duration) time.Duration {
	if left, ok := h.timeLeft(); ok {
		return min(wait, left/4)
	}
	return wait
}

func (h *half) timerFired() {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if !h.has(closed) {
		h.applyDeadline()
	}
}

// setOnSocket says whether calls go to the lifeline from now on. While they do not,
// setting a deadline leaves the socket alone.
func (h *half) setOnSocket(on bool) {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if h.onSocket = on; on && h.has(closed) {
		_ = h.socketDeadline(sock.LongAgo)
	} else if on {
		_ = h.socketDeadline(h.deadline)
	}
}

// close fails calls from now on, wakes a blocked one, and reports whether the
// half was open.
func (h *half) close() bool {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	wasOpen := h.raise(closed)
	if h.timer != nil {
		h.timer.Stop()
	}
	if h.onSocket {
		_ = h.socketDeadline(sock.LongAgo)
	}
	return wasOpen
}
