package shm

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// chunk is what one side copies before the other may start on it.
const chunk = 32 << 10

// link posts marks on a board in shared memory.
//
// Go's atomics are sequentially consistent, also between processes. So a peer
// that sees a mark sees the bytes before it; and since a sleeper posts its want
// before it looks at the mark once more, and the peer posts the mark before it
// looks at the want, one of the two always sees the other.
type link struct {
	mem          []byte
	out, in      []byte
	outPages     []byte
	mine, theirs *board
	bell         bell
	peer         unix.Ucred
}

func newLink(mem []byte, size ringbuf.Size, r role, socket *os.File, raw syscall.RawConn, peer unix.Ucred) *link {
	l := &link{mem: mem, peer: peer}
	l.mine, l.outPages = partOf(mem, size, r)
	l.theirs, l.in = partOf(mem, size, 1-r)
	l.out, l.in = l.outPages[:size], l.in[:size]
	l.bell.init(socket, raw, l.Mark)
	return l
}

func (l *link) Traits() fabric.Traits {
	return fabric.Traits{Transport: transport.SharedMemory, Direct: true, Chunk: chunk, PollCost: 1}
}

func (l *link) Rings() (out, in []byte) { return l.out, l.in }

func (l *link) Watch(failed func(error, time.Duration)) { l.bell.failed = failed }

func (l *link) Publish(m ringbuf.Mark) { l.post(fabric.Reading, m) }

func (l *link) Release(pos ringbuf.Pos) { l.post(fabric.Writing, ringbuf.At(pos)) }

// post shows a mark to one side of the peer, and wakes it if it sleeps for that.
func (l *link) post(to fabric.Side, m ringbuf.Mark) {
	l.mine.marks[to].Store(uint64(m))
	want := &l.theirs.wants[to]
	if w := want.Load(); w != 0 && w <= uint64(m) && want.CompareAndSwap(w, 0) {
		l.bell.ring()
	}
}

func (l *link) Mark(side fabric.Side) ringbuf.Mark { return ringbuf.Mark(l.theirs.marks[side].Load()) }

func (l *link) Poll(side fabric.Side) ringbuf.Mark { return l.Mark(side) }

func (l *link) Polling(bool) {}

func (l *link) Park(side fabric.Side, until ringbuf.Mark) {
	want := &l.mine.wants[side]
	want.Store(uint64(until))
	l.bell.wait(side, until)
	want.Store(0)
}

func (l *link) Wake(side fabric.Side) { l.bell.wake(side) }

func (l *link) Trim() { _ = unix.Madvise(l.outPages, unix.MADV_REMOVE) }

func (l *link) Flush(time.Duration) fabric.Delivery { return fabric.AllDelivered }

func (l *link) Stop() { l.bell.close() }

func (l *link) Free() { _ = unix.Munmap(l.mem) }
