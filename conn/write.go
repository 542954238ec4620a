package conn

import (
	"errors"
	"net"
	"os"
	"sync"
	"syscall"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/ringbuf"
)

// writer is the writing side. A call holds mu except while it blocks. Then it
// sets busy instead, which keeps other writes out and lets Close and a move in.
type writer struct {
	half
	mu        sync.Mutex
	busy      bool
	idle      sync.Cond // busy has been lowered
	memory    []byte
	ring      ringbuf.Writer
	published ringbuf.Pos
	caughtUp  bool // the lifeline has been given all that the ring held
	trim      trimmer
}

// enter takes the writer's turn, which unlocking mu ends.
func (w *writer) enter() {
	w.mu.Lock()
	for w.busy {
		w.idle.Wait()
	}
}

// block runs a call that may block, keeping the turn but not the lock.
func (w *writer) block(call func()) {
	w.busy = true
	w.mu.Unlock()
	call()
	w.mu.Lock()
	w.busy = false
	w.idle.Broadcast()
}

func (s *stream) write(p []byte) (int, error) {
	s.wr.enter()
	defer s.wr.mu.Unlock()
	n, err := s.fill(p)
	s.publish()
	return n, err
}

func (s *stream) writeBuffers(v *net.Buffers) (total int64, err error) {
	s.wr.enter()
	defer s.wr.mu.Unlock()
	defer s.publish()
	for len(*v) > 0 {
		n, err := s.fill((*v)[0])
		total += int64(n)
		if err != nil {
			(*v)[0] = (*v)[0][n:]
			return total, err
		}
		(*v)[0] = nil
		*v = (*v)[1:]
	}
	return total, nil
}

// fill copies p to the ring, or once the stream has moved, to the lifeline. The
// caller publishes the last part.
func (s *stream) fill(p []byte) (int, error) {
	if len(p) == 0 {
		return 0, s.wr.load().writeError()
	}
	n := 0
	for n < len(p) {
		space, err := s.awaitSpace(len(p) - n)
		if err != nil {
			if errors.Is(err, errUseLifeline) {
				var sent int
				s.wr.block(func() { sent, err = s.writeLifeline(p[n:]) })
				s.wr.count.Add(uint64(sent))
				n += sent
			}
			return n, err
		}
		copied := fabric.Copy(space[:min(len(space), s.traits.Chunk)], p[n:])
		s.advance(copied)
		n += copied
	}
	return n, nil
}

func (f flags) writeError() error {
	if f&(closed|expired) == 0 && f&(shut|broken) != 0 {
		return errBrokenPipe
	}
	return f.interruption()
}

// minWait is the least room that a blocked writer waits for. Waiting for less
// would have it follow the reader byte by byte.
const minWait = 4 << 10

// awaitSpace returns the next free bytes of the ring, waiting for at least one.
// want is how many the caller has.
func (s *stream) awaitSpace(want int) ([]byte, error) {
	w := &s.wr
	for {
		f := w.load()
		if f != 0 {
			if err := f.writeError(); err != nil {
				return nil, err
			}
			if f&onLifeline != 0 {
				return nil, errUseLifeline
			}
			w.block(func() { w.wait(f, ^ringbuf.Mark(0)) })
			continue
		}
		if span := w.ring.Space(); span.Length > 0 {
			return span.In(w.memory), nil
		}
		if !s.refreshCredit() || w.ring.Space().Length > 0 {
			continue
		}
		s.publish()
		until := w.ring.Credited() + ringbuf.Pos(min(max(want, minWait), int(s.size/4)))
		w.block(func() { w.wait(f, ringbuf.At(until)) })
	}
}

// refreshCredit asks the link how far the peer has read, and reports whether the
// answer made sense.
func (s *stream) refreshCredit() bool {
	err := s.wr.ring.Credit(s.link.Mark(fabric.Writing).Pos())
	if err != nil {
		s.reset(err)
	}
	return err == nil
}

// advance takes n filled bytes into the stream, and publishes each full chunk.
func (s *stream) advance(n int) {
	w := &s.wr
	w.ring.Advance(n)
	if w.ring.Written()-w.published >= ringbuf.Pos(s.traits.Chunk) {
		s.publish()
	}
}

func (s *stream) publish() {
	w := &s.wr
	written := w.ring.Written()
	if written == w.published {
		return
	}
	raceRelease()
	w.count.Add(uint64(written - w.published))
	w.published = written
	s.link.Publish(ringbuf.At(written))
	if s.traits.Direct && !w.trim.armed && written-w.trim.at > trimAfter {
		s.armTrim(trimDelay)
	}
}

func (s *stream) writeLifeline(p []byte) (int, error) {
	s.sending.Lock()
	defer s.sending.Unlock()
	n, err := s.lifeline.Write(p)
	switch err = unwrapOp(err); {
	case err == nil:
		return n, nil
	case errors.Is(err, os.ErrDeadlineExceeded):
		if s.wr.has(closed) {
			err = net.ErrClosed
		}
		return n, err
	case !errors.Is(err, syscall.EPIPE) && !errors.Is(err, net.ErrClosed):
		s.cause.CompareAndSwap(nil, &err) // this write took the error that a read would have got
	}
	s.wr.raise(broken)
	return n, s.wr.load().writeError()
}

func (s *stream) closeWrite() error {
	if s.wr.has(closed) {
		return net.ErrClosed
	}
	s.endStream()
	return nil
}

// endStream marks the end of the outgoing stream, wherever that now runs. During
// a move it leaves this to the mover.
func (s *stream) endStream() {
	w := &s.wr
	w.mu.Lock()
	defer w.mu.Unlock()
	f := w.load()
	switch {
	case !w.raise(shut):
	case w.caughtUp:
		_ = s.lifeline.CloseWrite()
	case f&(offRing|broken) == 0:
		raceRelease()
		s.link.Publish(ringbuf.EndAt(w.ring.Written()))
	}
}
