package shm

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/ringbuf"
)

// drainEvery is how many rings may lie unread in the socket. Go's poller is
// edge-triggered and reports each one whether or not the last was read, so most
// wake-ups cost the sleeper no read.
const drainEvery = 16

// bell wakes the peer with a byte on the door's socket. An eventfd would be a
// little cheaper, but a peer that shares one can make writes to it block.
//
// A reader and a writer may sleep at once, and a descriptor takes one waiter.
// The first to come listens at the socket, with no goroutine in between, and
// nudges the other when the bell was for it or when it leaves.
type bell struct {
	socket *os.File
	raw    syscall.RawConn
	mark   func(fabric.Side) ringbuf.Mark
	send   func(fd uintptr)

	failed   func(error, time.Duration)
	failOnce sync.Once

	listening atomic.Pointer[sleeper]
	sleepers  [2]sleeper
	waits     atomic.Uint32 // since the last drain; the peer rings once a wait at most
	closed    atomic.Bool
	files     atomic.Pointer[Files]
	scratch   [4 * drainEvery]byte
}

type sleeper struct {
	side  fabric.Side
	until atomic.Uint64 // zero while awake
	woken atomic.Bool
	nudge chan struct{}
	heard func(fd uintptr) bool
}

func (b *bell) init(socket *os.File, raw syscall.RawConn, mark func(fabric.Side) ringbuf.Mark) {
	b.socket, b.raw, b.mark, b.send = socket, raw, mark, b.sendByte
	for i := range b.sleepers {
		s, other := &b.sleepers[i], &b.sleepers[1-i]
		s.side, s.nudge = fabric.Side(i), make(chan struct{}, 1)
		s.heard = func(fd uintptr) bool {
			b.drain(fd)
			if b.due(other) {
				other.poke()
			}
			return b.due(s)
		}
	}
}

func (b *bell) ring() { _ = b.raw.Control(b.send) }

var oneByte byte

func (b *bell) sendByte(fd uintptr) {
	// The call cannot block, so the scheduler need not know of it.
	_, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(&oneByte)), 1,
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	// A peer that has left is reported by the lifeline. Any other error would
	// leave it asleep.
	if errno != 0 && errno != unix.EPIPE && errno != unix.ECONNRESET {
		b.failOnce.Do(func() { b.failed(os.NewSyscallError("waking the peer", errno), 0) })
	}
}

func (b *bell) drain(fd uintptr) {
	if b.waits.Load() < drainEvery {
		return
	}
	b.waits.Store(0)
	if f := b.files.Load(); f != nil {
		f.receive(int(fd))
	} else {
		_, _ = unix.Read(int(fd), b.scratch[:])
	}
}

// due reports whether s sleeps and should not.
func (b *bell) due(s *sleeper) bool {
	until := ringbuf.Mark(s.until.Load())
	return until != 0 && (s.woken.Load() || b.mark(s.side) >= until)
}

func (s *sleeper) poke() {
	select {
	case s.nudge <- struct{}{}:
	default:
	}
}

func (b *bell) wait(side fabric.Side, until ringbuf.Mark) {
	s, other := &b.sleepers[side], &b.sleepers[1-side]
	b.waits.Add(1)
	s.until.Store(uint64(until))
	switch {
	case b.due(s):
	case !b.closed.Load() && b.listening.CompareAndSwap(nil, s):
		if err := b.raw.Read(s.heard); errors.Is(err, os.ErrDeadlineExceeded) {
			_ = b.socket.SetReadDeadline(time.Time{})
		} else if err != nil && !b.closed.Swap(true) {
			b.failOnce.Do(func() { b.failed(err, 0) })
		}
		b.listening.Store(nil)
		if other.until.Load() != 0 {
			other.poke()
		}
	default:
		<-s.nudge
	}
	s.until.Store(0)
	s.woken.Store(false)
}

func (b *bell) wake(side fabric.Side) {
	s := &b.sleepers[side]
	s.woken.Store(true)
	if b.listening.Load() == s {
		_ = b.socket.SetReadDeadline(sock.LongAgo)
	} else {
		s.poke()
	}
}

func (b *bell) close() {
	b.closed.Store(true)
	_ = b.socket.Close()
}
