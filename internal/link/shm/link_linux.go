package shm

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/atomics"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/ringbuf"
)

// copyChunk is what one side copies before the other may start on it.
const copyChunk = 32 << 10

// line is a word on its own pair of cache lines, which processors fetch together.
type line struct {
	atomic.Uint64
	_ [120]byte
}

// position is a line with a second word: beside how far a side has written, its ring's origin.
type position struct {
	atomic.Uint64
	origin atomic.Uint64
	_      [112]byte
}

// board is where both sides of a link post their state, in the host's byte order.
type board struct {
	sides [2]side // by role
	freed line    // a bit for each role, and one more once the pages have been given back
}

// side is indexed by the counter that the peer reads, link.Arrived or link.Credit.
type side struct {
	// positions are how far this side has written, and how far it has read.
	positions [2]position
	// wants are the peer's positions at which this side's sleeping calls want the
	// doorbell, or zero. The peer clears one when it rings.
	wants [2]line
}

// stopped, in the position that a side has written to, freezes it. Either side sets it
// in both, so the two agree on where each ring ends.
const stopped = 1 << 63

const trimmed = 1 << 2

// free has the second side to leave give the rings' pages back.
func (b *board) free(r role, trim func()) {
	if atomics.OrUint64(&b.freed.Uint64, 1<<r)&(1<<(1-r)) != 0 {
		trim()
		b.freed.Or(trimmed)
	}
}

// reuse clears a board that both sides have left, and reports whether they have.
func (b *board) reuse() bool {
	if b.freed.Load()&trimmed == 0 {
		return false
	}
	*b = board{}
	return true
}

// driver implements [link.Driver] on a board.
//
// Go's atomics are sequentially consistent, also between processes. So a peer that sees
// a position sees the bytes before it; and since a sleeper posts its want before it
// looks at the position once more, and the peer posts the position before it looks at
// the want, one of the two always sees the other.
type driver struct {
	mine, theirs *side
	published    ringbuf.Pos
	sleepers     [2]atomic.Pointer[link.Waker]

	board      *board
	arena      *arena
	chunk      *chunk
	place      place
	window     int // of the outgoing ring; only its writer changes it, and Free
	failed     func(error, time.Duration)
	fail, stop sync.Once
}

var errStopped = reason.New(reason.PathFailed, "the peer has left the link")

func (d *driver) Publish(pos ringbuf.Pos) bool {
	if !d.mine.positions[link.Arrived].CompareAndSwap(uint64(d.published), uint64(pos)) {
		d.fail.Do(func() { d.failed(errStopped, 0) })
		return false
	}
	d.published = pos
	d.wake(link.Arrived, pos)
	return true
}

func (d *driver) ReturnCredit(pos ringbuf.Pos) {
	d.mine.positions[link.Credit].Store(uint64(pos))
	d.wake(link.Credit, pos)
}

// wake rings if the peer sleeps for a position that has been reached.
func (d *driver) wake(c link.Counter, pos ringbuf.Pos) {
	want := &d.theirs.wants[c]
	if w := want.Load(); w != 0 && w <= uint64(pos) && want.CompareAndSwap(w, 0) {
		d.ring(c)
	}
}

func (d *driver) Position(c link.Counter) ringbuf.Pos {
	if c == link.Confirmed {
		return d.published
	}
	return ringbuf.Pos(d.theirs.positions[c].Load() &^ stopped)
}

func (d *driver) Poll(c link.Counter) ringbuf.Pos { return d.Position(c) }

func (d *driver) Polling(bool) {}

func (d *driver) Sleep(c link.Counter, until ringbuf.Pos, w *link.Waker) {
	if c == link.Confirmed { // Publish has failed, and so the link
		<-w.C
		return
	}
	d.sleepers[c].Store(w)
	d.mine.wants[c].Store(uint64(until))
	if d.Position(c) < until {
		<-w.C
	}
	d.mine.wants[c].Store(0)
	d.sleepers[c].Store(nil)
}

func (d *driver) Stop() {
	d.stop.Do(func() {
		d.mine.positions[link.Arrived].Or(stopped)
		d.theirs.positions[link.Arrived].Or(stopped)
	})
}

func (d *driver) Free() { d.arena.free(d) }
