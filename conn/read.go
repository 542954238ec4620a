package conn

import (
	"errors"
	"io"
	"net"
	"os"
	"sync"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/ringbuf"
)

// reader is the reading side. A call holds mu from start to end.
type reader struct {
	half
	mu     sync.Mutex
	memory []byte
	ring   ringbuf.Reader
	cut    bool // nothing follows what the ring holds but a reset

	// The watcher sets these before it raises offRing.
	final     ringbuf.Mark
	continues bool // on the lifeline

	_ [64]byte // keeps the writer's fields off these cache lines
}

// errUseLifeline tells a call that the ring's part of the stream is over.
var errUseLifeline = errors.New("the stream goes on over TCP")

func (s *stream) read(p []byte) (int, error) {
	r := &s.rd
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(p) == 0 {
		return 0, (r.load() & closed).interruption()
	}
	data, err := s.awaitData()
	if err != nil {
		if errors.Is(err, errUseLifeline) {
			return s.readLifeline(p)
		}
		return 0, err
	}
	n := 0
	for len(data) > 0 {
		copied := fabric.Copy(p[n:], data[:min(len(data), s.traits.Chunk)])
		s.consume(copied)
		if n += copied; n == len(p) {
			break
		}
		data = s.data(r.load())
	}
	return n, nil
}

// awaitData returns the next bytes in the ring, waiting for at least one.
func (s *stream) awaitData() ([]byte, error) {
	r := &s.rd
	for {
		f := r.load()
		if err := f.interruption(); err != nil {
			return nil, err
		}
		switch data := s.data(f); {
		case len(data) > 0:
			return data, nil
		case r.ring.Arrived().Ended():
			raceAcquire()
			return nil, io.EOF
		case r.cut, f&offRing != 0 && !r.continues:
			return nil, s.resetError()
		case f&offRing != 0:
			return nil, errUseLifeline
		case f&shut != 0:
			return nil, io.EOF
		}
		r.wait(f, r.ring.Arrived()+1)
	}
}

// data returns the next bytes in the ring, if any. It asks the link only when it
// knows of none, since the answer lies in memory that the peer keeps writing.
func (s *stream) data(f flags) []byte {
	r := &s.rd
	span := r.ring.Data()
	if span.Length == 0 && !r.cut {
		var mark ringbuf.Mark
		if f&offRing != 0 {
			mark = r.final
		} else {
			mark = s.link.Mark(fabric.Reading)
		}
		if err := r.ring.Arrive(mark); err != nil {
			r.cut = true
			s.reset(err)
		}
		span = r.ring.Data()
	}
	return span.In(r.memory)
}

// consume gives the first n bytes of data back to the peer.
func (s *stream) consume(n int) {
	r := &s.rd
	raceAcquire()
	r.ring.Advance(n)
	r.count.Store(uint64(r.ring.Consumed()))
	s.link.Release(r.ring.Consumed())
}

func (s *stream) readLifeline(p []byte) (int, error) {
	r := &s.rd
	n, err := s.lifeline.Read(p)
	r.count.Add(uint64(n))
	switch {
	case err == nil:
		return n, nil
	case r.has(closed):
		return n, net.ErrClosed
	case errors.Is(err, os.ErrDeadlineExceeded):
		return n, os.ErrDeadlineExceeded
	case errors.Is(err, io.EOF) && s.endedCleanly():
		return n, io.EOF
	}
	r.cut = true
	s.reset(unwrapOp(err))
	return n, s.resetError()
}

// endedCleanly reports whether the end of the lifeline was the peer's FIN. The
// kernel tells only one call of a reset: if that was a write, reads see an end.
func (s *stream) endedCleanly() bool {
	if sock.HealthOf(s.lifeline).Closed {
		s.sending.Lock()
		defer s.sending.Unlock()
	}
	return s.cause.Load() == nil
}

func (s *stream) closeRead() error {
	r := &s.rd
	r.deadlineMu.Lock()
	defer r.deadlineMu.Unlock()
	if r.has(closed) {
		return net.ErrClosed
	}
	r.raise(shut)
	if r.onTCP {
		_ = s.lifeline.CloseRead()
	}
	return nil
}

// unwrapOp strips the *net.OpError from an error of the lifeline.
func unwrapOp(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return op.Err
	}
	return err
}
