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

// counter is a position that one side moves and the other waits for. Moving it and waking
// the waiter then take one cache line.
type counter struct {
	position atomic.Uint64
	origin   atomic.Uint64 // of the ring, beside how far it is written
	// want is the position at which the other side's sleeping call wants the doorbell, or
	// zero. Whoever rings clears it.
	want atomic.Uint64
	_    [104]byte
}

// board is where both sides of a link post their state, in the host's byte order.
type board struct {
	sides [2]side // by role
	freed line    // a bit for each role, and one more once the pages have been given back
}

// side is how far one side has written and how far it has read. It is indexed by what
// those are to the peer, link.Arrived and link.Credit.
type side [2]counter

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

// driver implements [link.Driver] and [link.SharedMemory] on a board.
//
// Go's atomics are sequentially consistent, also between processes. So a peer that sees
// a position sees the bytes before it; and since a sleeper posts its want before it
// looks at the position once more, and the peer posts the position before it looks at
// the want, one of the two always sees the other.
type driver struct {
	mine, theirs *side
	published    ringbuf.Pos
	wakers       [2]link.Waker // as the chunk has them
	chunk        *chunk
	place        place
	role         role // a copy of the session's, which lies behind two pointers

	link       link.Link
	board      *board
	arena      *arena
	window     int // of the outgoing ring; only its writer changes it, and Free
	failed     func(error, time.Duration)
	fail, stop sync.Once
}

var errStopped = reason.New(reason.PathFailed, "the peer has left the link")

func (d *driver) Publish(pos ringbuf.Pos) bool {
	if !d.mine[link.Arrived].position.CompareAndSwap(uint64(d.published), uint64(pos)) {
		d.fail.Do(func() { d.failed(errStopped, 0) })
		return false
	}
	d.published = pos
	d.wake(link.Arrived, pos)
	return true
}

func (d *driver) ReturnCredit(pos ringbuf.Pos) {
	d.mine[link.Credit].position.Store(uint64(pos))
	d.wake(link.Credit, pos)
}

// wake rings if the peer sleeps for a position that has been reached.
func (d *driver) wake(c link.Counter, pos ringbuf.Pos) {
	want := &d.mine[c].want
	if w := want.Load(); w != 0 && w <= uint64(pos) && want.CompareAndSwap(w, 0) {
		d.ring(c)
	}
}

func (d *driver) Position(c link.Counter) ringbuf.Pos {
	if c == link.Confirmed {
		return d.published
	}
	return ringbuf.Pos(d.theirs[c].position.Load() &^ stopped)
}

func (d *driver) Poll(c link.Counter) ringbuf.Pos { return d.Position(c) }

func (d *driver) Polling(bool) {}

func (d *driver) Sleep(c link.Counter, until ringbuf.Pos, w *link.Waker) {
	if c == link.Confirmed { // Publish has failed, and so the link
		<-w.C
		return
	}
	if d.wakers[c] != *w {
		d.setWaker(c, *w)
	}
	want := &d.theirs[c].want
	want.Store(uint64(until))
	if d.Position(c) < until {
		<-w.C
	}
	if want.Load() != 0 {
		want.Store(0)
	}
}

func (d *driver) ReaderSleeps() bool { return d.mine[link.Arrived].want.Load() != 0 }

func (d *driver) Stop() {
	d.stop.Do(func() {
		d.mine[link.Arrived].position.Or(stopped)
		d.theirs[link.Arrived].position.Or(stopped)
	})
}

func (d *driver) OpenFiles() link.Files { return d.arena.session.openFiles(d.place.link) }

func (d *driver) Free() { d.arena.free(d) }
