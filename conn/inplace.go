package conn

import (
	"errors"
	"io"
	"net"
	"slices"
	"syscall"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// This file serves the programs that `rdmanet go` builds, whose system calls reach the engine.
// It has functions and no methods, so that a Conn shows programs nothing of it.

// Lifeline returns the connection's socket.
func Lifeline(c *Conn) *net.TCPConn { return c.s.lifeline }

// Pin keeps the stream bare on its lifeline for good, so that others may use that too. It
// fails if the stream has begun to leave, or has read ahead.
func Pin(c *Conn, why *reason.Error) (pinned bool) {
	bubble.Avoid(func() { pinned = !c.s.rd.has(hasAhead) && c.s.member.Pin(why) })
	return pinned
}

// Input is the stream during one call of a raw read's function.
type Input struct {
	c *Conn
	// drained says that the function has taken bytes, or found none.
	drained bool
}

// ReadInPlace is a raw read that needs no stand-in socket. It gives up, and is not done, if f
// leaves input where it is and waits for more.
func ReadInPlace(c *Conn, f func(*Input) bool) (done bool, err error) {
	bubble.Avoid(func() { done, err = c.readInPlace(f) })
	return done, c.wrap("raw-read", err)
}

func (c *Conn) readInPlace(f func(*Input) bool) (done bool, err error) {
	s, r := c.s, &c.s.rd
	if r.has(closed) {
		return true, net.ErrClosed
	}
	r.turn.Lock()
	defer s.leaveReader()
	for in, first := (&Input{c: c}), true; ; first = false {
		if err := r.load().interruption(); err != nil {
			return true, err
		}
		if in.drained = false; f(in) {
			return true, nil
		}
		if !first && !in.drained {
			return false, nil
		}
		if err := s.awaitInput(); err != nil {
			return true, err
		}
	}
}

// awaitInput returns once a read would not block. Bytes in a ring stay there.
func (s *stream) awaitInput() error {
	r := &s.rd
	if r.has(hasAhead) {
		return nil
	}
	ring, _, err := s.next(nil, true)
	for ring == nil && err == nil && len(r.ahead.data) == 0 {
		// The lifeline's bytes may be a record alone, which only reading tells.
		room := slices.Grow(r.ahead.data, minAhead)[:minAhead]
		var n int
		ring, n, err = s.next(room, true)
		r.ahead.data = room[:n]
	}
	defer r.dropAhead(0)
	if isInterruption(err) {
		return err
	}
	if err != io.EOF {
		r.ahead.err = err
	}
	return nil
}

// maxProbe is the longest read that is taken for a pool's test of an idle connection.
const maxProbe = 64

// Receive is recv(2) on a socket that does not block.
func (in *Input) Receive(p []byte, peek bool) (int, syscall.Errno) {
	s, r := in.c.s, &in.c.s.rd
	var n int
	var err error
	switch {
	case len(p) == 0:
		return 0, 0
	case peek || len(p) <= maxProbe:
		n, err = s.probe(p)
		if !peek && n > 0 {
			r.dropAhead(n)
		}
	default:
		n, err = s.readNow(p)
	}
	in.drained = in.drained || err == nil && (n == 0 || !peek)
	switch {
	case n > 0, err == io.EOF:
		return n, 0
	case err == nil:
		return 0, syscall.EAGAIN
	}
	return 0, errnoOf(err)
}

// probe copies what has arrived, and leaves it ahead. It asks the lifeline for news too.
func (s *stream) probe(p []byte) (int, error) {
	a := &s.rd.ahead
	switch ending, err := s.readAhead(false); {
	case len(a.data) > 0, err != nil:
		return copy(p, a.data), err
	case ending == sock.Ended:
		return 0, io.EOF
	}
	return 0, a.err
}

// readNow is a read that does not wait.
func (s *stream) readNow(p []byte) (total int, err error) {
	r := &s.rd
	for more := true; more && total < len(p); {
		// A buffer that waiting has filled says that the lifeline has more.
		more = len(r.ahead.data) >= minAhead
		ring, n, err := s.next(p[total:], false)
		if ring != nil {
			n, more = link.Copy(p[total:], ring[:min(len(ring), r.lease.Chunk)]), true
			s.consume(n)
		}
		if total += n; err != nil && total == 0 {
			return 0, err
		} else if err != nil {
			if err != io.EOF && !isInterruption(err) {
				r.ahead.err = err
				r.dropAhead(0)
			}
			break
		}
	}
	return total, nil
}

// Show calls f with a socket that stands in for the stream.
func (in *Input) Show(f func(fd uintptr)) syscall.Errno {
	c, r := in.c, &in.c.s.rd
	ending, err := c.s.readAhead(false)
	if err != nil {
		return errnoOf(err)
	}
	did, err := sock.ShowInput(r.ahead.data, ending, func(fd uintptr) bool {
		f(fd)
		return true
	})
	in.drained = in.drained || did.Taken > 0 || len(r.ahead.data) == 0 && ending == sock.Open
	if r.dropAhead(did.Taken); err == nil && (len(did.Written) > 0 || did.Shut) {
		err = c.sendFromRead(did)
	}
	return errnoOf(err)
}

// errnoOf gives EAGAIN for a deadline or a Close, which the raw read then reports itself.
func errnoOf(err error) syscall.Errno {
	errno := syscall.EAGAIN
	if err == nil {
		return 0
	}
	errors.As(err, &errno)
	return errno
}
