package conn

import (
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/spin"
	"github.com/go-rdma/rdma/ringbuf"
)

// flags are all that can keep a call off the fast path, in one word. Except for
// expired, none is ever lowered.
type flags uint32

const (
	closed     flags = 1 << iota // by Close
	expired                      // the deadline has passed
	shut                         // by CloseRead or CloseWrite
	broken                       // writing: nobody will read any more
	offRing                      // the ring gets no further bytes from the link or from Write
	onLifeline                   // writing: calls go to the lifeline
)

// half is what the reading and the writing side have in common: flags, a
// deadline, and a way to wait for the peer.
type half struct {
	link     fabric.Link
	side     fabric.Side
	pollCost int

	flags  atomic.Uint32
	parked atomic.Bool
	count  atomic.Uint64 // bytes so far, for statistics

	// The call that waits owns these.
	spinner spin.Waiter
	seen    flags
	until   ringbuf.Mark

	deadlineMu  sync.Mutex
	deadline    time.Time
	timer       *time.Timer
	onTCP       bool // calls block in the lifeline, so the deadline belongs there too
	tcpDeadline func(time.Time) error
}

func (h *half) init(s *stream, side fabric.Side, tcpDeadline func(time.Time) error) {
	h.link, h.side, h.tcpDeadline = s.link, side, tcpDeadline
	h.pollCost = s.traits.PollCost
	h.spinner = spin.NewWaiter(s.settings.Spin)
}

func (h *half) load() flags      { return flags(h.flags.Load()) }
func (h *half) has(f flags) bool { return h.load()&f != 0 }

// raise sets flags, wakes a sleeping call, and reports whether they are new.
// It stores before it looks for a sleeper, and wait does the reverse.
func (h *half) raise(f flags) bool {
	old := flags(h.flags.Or(uint32(f)))
	if h.parked.Load() {
		h.link.Wake(h.side)
	}
	return old&f != f
}

// interruption returns the error of a call that must not go on, whatever is in the ring.
func (f flags) interruption() error {
	switch {
	case f&closed != 0:
		return net.ErrClosed
	case f&expired != 0:
		return os.ErrDeadlineExceeded
	}
	return nil
}

// wait returns when the peer's mark has reached until, when the flags are no
// longer the ones seen, or for no reason.
func (h *half) wait(seen flags, until ringbuf.Mark) {
	h.seen, h.until = seen, until
	h.spinner.Wait(h)
}

// Park implements spin.Poller.
func (h *half) Park() {
	h.parked.Store(true)
	if h.load() == h.seen {
		h.link.Park(h.side, h.until)
	}
	h.parked.Store(false)
}

// Ready implements spin.Poller.
func (h *half) Ready(n int) bool {
	for ; n > 0; n -= h.pollCost {
		if h.link.Poll(h.side) >= h.until || h.load() != h.seen {
			return true
		}
	}
	return false
}

// Polling implements spin.Poller.
func (h *half) Polling(on bool) { h.link.Polling(on) }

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
	if h.onTCP {
		_ = h.tcpDeadline(t)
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
		h.flags.And(^uint32(expired))
	}
}

func (h *half) timerFired() {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if !h.has(closed) {
		h.applyDeadline()
	}
}

// handOver passes the deadline to the lifeline, now and from now on.
func (h *half) handOver() {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	h.onTCP = true
	_ = h.tcpDeadline(h.deadline)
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
	if h.onTCP {
		_ = h.tcpDeadline(sock.LongAgo)
	}
	return wasOpen
}
