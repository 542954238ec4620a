package conn

import (
	"errors"
	"io"
	"net"
	"syscall"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// This file serves the programs that `rdmanet go` builds, whose system calls reach the engine.
// It has functions and no methods, so that a Conn shows programs nothing of it.

// Lifeline returns the connection's socket.
func Lifeline(c *Conn) *net.TCPConn { return c.s.lifeline }

// Linger returns the linger time that was last set. The lifeline's may be the writer's own.
func Linger(c *Conn) int { return c.s.programsLinger() }

// Pin keeps the stream bare on its lifeline for good, so that others may use that too. It
// fails if the stream has begun to leave, or has read ahead.
func Pin(c *Conn, why *reason.Error) (pinned bool) {
	s := c.s
	if bubble.Avoid(func() { pinned = s.member.Pin(why) }); !pinned {
		return false
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.pinned = s.pinned || !s.readsAhead && !s.rd.has(hasAhead) && !s.path.Reader.Holds()
	return s.pinned
}

// Input is the stream during one call of a raw read's function.
type Input struct {
	c *Conn
	// drained says that the function has taken bytes, or found none.
	drained bool
	// inBubble says that the function runs in a synctest bubble, which the methods then leave.
	inBubble bool
}

// ReadInPlace is a raw read that needs no stand-in socket. It gives up, and is not done, if f
// leaves input where it is and waits for more.
func ReadInPlace(c *Conn, f func(*Input) bool) (done bool, err error) {
	if in := (&Input{c: c, inBubble: bubble.Inside()}); in.inBubble {
		done, err = in.readOutside(f)
	} else {
		done, err = in.read(f)
	}
	return done, c.wrap("raw-read", err)
}

func (in *Input) readOutside(f func(*Input) bool) (done bool, err error) {
	bubble.AvoidWith(f, func(f func(*Input) bool) { done, err = in.read(f) })
	return done, err
}

func (in *Input) read(f func(*Input) bool) (done bool, err error) {
	s, r := in.c.s, &in.c.s.rd
	if r.has(closed) {
		return true, net.ErrClosed
	}
	r.turn.Lock()
	defer s.leaveReader()
	for first := true; ; first = false {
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

// awaitInput returns once a read may not block. It takes no byte of the program's.
func (s *stream) awaitInput() error {
	r := &s.rd
	if r.has(hasAhead) {
		return nil
	}
	ring, _, err := s.next(nil, true)
	if ring == nil && err == nil {
		var held bool
		if s.Apply(func(p *path.Stream) { held = p.Reader.Holds() }); !held && !sock.AwaitInput(s.lifeline) {
			r.timerFired() // the lifeline's timer may be the first
		}
	}
	if isInterruption(err) {
		return err
	}
	s.keepError(err)
	return nil
}

// keepError leaves the error of a read for the next.
func (s *stream) keepError(err error) {
	if r := &s.rd; err != nil && err != io.EOF && !isInterruption(err) {
		r.ahead.err = err
		r.dropAhead(0)
	}
}

// maxProbe is the longest read that is taken for a pool's test of an idle connection.
const maxProbe = 64

// Receive is recv(2) on a socket that does not block.
func (in *Input) Receive(p []byte, peek bool) (int, syscall.Errno) {
	if in.inBubble {
		return in.receiveOutside(p, peek)
	}
	return in.receive(p, peek)
}

func (in *Input) receiveOutside(p []byte, peek bool) (n int, errno syscall.Errno) {
	bubble.Leave(func() { n, errno = in.receive(p, peek) })
	return n, errno
}

func (in *Input) receive(p []byte, peek bool) (int, syscall.Errno) {
	s, r := in.c.s, &in.c.s.rd
	var n int
	var err error
	switch {
	case len(p) == 0:
		return 0, 0
	case peek || len(p) <= maxProbe && r.lease != nil:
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

// probe copies what has arrived, and leaves it in a bare stream's socket, or else ahead. It asks
// the lifeline for news too.
func (s *stream) probe(p []byte) (int, error) {
	a := &s.rd.ahead
	s.mu.Lock()
	if pr := &s.path.Reader; pr.State() == path.Bare && !pr.Holds() && !s.rd.has(hasAhead) {
		defer s.mu.Unlock() // which keeps a marker from being expected meanwhile
		return sock.PeekNow(s.lifeline, p)
	}
	s.readsAhead = true
	s.mu.Unlock()
	defer s.endAhead()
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
	for more := true; more && total < len(p); {
		ring, n, err := s.next(p[total:], false)
		if more = ring != nil; more {
			n = s.copyRing(p[total:], ring)
		}
		if total += n; total == 0 {
			return 0, err
		}
		s.keepError(err)
	}
	return total, nil
}

// Show calls f with a socket that stands in for the stream.
func (in *Input) Show(f func(fd uintptr)) (errno syscall.Errno) {
	once := func(fd uintptr) bool {
		f(fd)
		return true
	}
	bubble.AvoidWith(once, func(f func(uintptr) bool) { errno = in.show(f) })
	return errno
}

func (in *Input) show(f func(fd uintptr) bool) syscall.Errno {
	c, r := in.c, &in.c.s.rd
	if !c.s.beginAhead() {
		socket, _ := c.s.lifeline.SyscallConn() // fails for a nil socket only
		return errnoOf(socket.Control(func(fd uintptr) { f(fd) }))
	}
	defer c.s.endAhead()
	ending, err := c.s.readAhead(false)
	if err != nil {
		return errnoOf(err)
	}
	did, err := sock.ShowInput(r.ahead.data, ending, f)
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
