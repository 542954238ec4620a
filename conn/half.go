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
//
// Among many connections a call finds none of this in the cache, and most of its time goes to
// fetching it. So the fields that calls on a ring use lie together, here and in the two sides.
type half struct {
	// The turn guards these.
	start      ringbuf.Pos // of the run in progress
	overflowed *lease      // of the last run, if the bytes since may have overflowed
	meter      meter

	overflowCount atomic.Uint64 // bytes that have overflowed, which are not in counts
	socket        *net.TCPConn
	setter        deadlineSetter

	deadlineMu sync.Mutex
	deadline   time.Time
	timer      *time.Timer
	onSocket   bool // calls block in the lifeline, so the deadline belongs there too

	flags     atomic.Uint32
	parked    atomic.Bool
	onRing    atomic.Bool // lease is set
	choresDue atomic.Bool // for whoever gives up the turn, or finds it free

	// The turn guards these.
	lease   *lease // of the run in progress
	link    direction
	waker   link.Waker
	watcher *sock.Watcher // reading: armed before a sleep on a ring
	until   ringbuf.Pos
	seen    flags
	counter link.Counter
	spinner spin.Waiter

	counts [transport.Count]atomic.Uint64 // bytes so far, for statistics
}

// direction is what one half uses of its lease's [link.Link]. It is a copy, since the
// original lies behind three pointers.
type direction struct {
	link.Driver
	memory          []byte
	origin          *atomic.Uint64
	chunk, pollCost int
	transport       transport.Kind
}

// isDirect is [link.Link.Direct].
func (d *direction) isDirect() bool { return d.origin != nil }

// beginRun takes the half's ring of the lease, and that ring's origin.
func (h *half) beginRun(l *lease, memory []byte, origin *atomic.Uint64) {
	h.lease = l
	h.link = direction{Driver: l.Driver, memory: memory, origin: origin, chunk: l.Chunk, pollCost: l.PollCost, transport: l.Transport}
	h.onRing.Store(true)
}

func (h *half) endRun() {
	h.lease, h.link = nil, direction{}
	h.onRing.Store(false)
}

func (h *half) init(spinFor time.Duration, socket *net.TCPConn, setter deadlineSetter) {
	h.spinner, h.socket, h.setter, h.onSocket = spin.NewWaiter(spinFor), socket, setter, true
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
	if h.link.isDirect() {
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
		h.link.Sleep(h.counter, h.until, &h.waker)
	})
}

// Ready implements spin.Poller.
func (h *half) Ready(n int) bool {
	for driver, cost := h.link.Driver, h.link.pollCost; n > 0; n -= cost {
		if driver.Poll(h.counter) >= h.until || h.load() != h.seen {
			return true
		}
	}
	return false
}

// Polling implements spin.Poller.
func (h *half) Polling(on bool) { h.link.Polling(on) }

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
		h.setSocketDeadline(sock.LongAgo)
	}
	return wasOpen
}
