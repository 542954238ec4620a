package conn

import (
	"errors"
	"io"
	"net"
	"os"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/sock"
)

const (
	// maxAhead is the most that a raw read can see at once. It is TCP's initial receive buffer.
	maxAhead = 128 << 10
	// minAhead is the buffer that a raw read holds while it waits.
	minAhead = 512
)

// readAhead is what a raw read has taken from the ring or the lifeline, and its function has
// left. It comes before all else. The reader's turn guards it.
type readAhead struct {
	data []byte
	err  error // follows data, and lasts: a socket tells of its reset only once
}

// takeAhead is a read while hasAhead is raised.
func (r *reader) takeAhead(p []byte) (int, error) {
	if len(r.ahead.data) == 0 {
		return 0, r.ahead.err
	}
	n := copy(p, r.ahead.data)
	r.dropAhead(n)
	return n, nil
}

// dropAhead drops the first n bytes, and brings the flag in line with the rest.
func (r *reader) dropAhead(n int) {
	a := &r.ahead
	if a.data = a.data[n:]; len(a.data) == 0 {
		a.data = nil
	}
	if a.data == nil && a.err == nil {
		r.lower(hasAhead)
	} else {
		r.raise(hasAhead)
	}
}

// beginAhead reports whether the caller, which has the turn, may read ahead until endAhead.
func (s *stream) beginAhead() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readsAhead = !s.pinned
	return s.readsAhead
}

func (s *stream) endAhead() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.readsAhead = false
}

// rawRead calls f at once, and then whenever the stream has something new, until it is done.
func (c *Conn) rawRead(f func(fd uintptr) bool) error {
	s, r := c.s, &c.s.rd
	if r.has(closed) {
		return net.ErrClosed
	}
	r.turn.Lock()
	defer s.leaveReader()
	if !s.beginAhead() {
		socket, _ := s.lifeline.SyscallConn() // fails for a nil socket only
		return unwrapOp(socket.Read(f))
	}
	defer s.endAhead()
	for first, wait := true, false; ; first = false {
		ending, err := s.readAhead(wait)
		if err != nil {
			return err
		}
		did, err := sock.ShowInput(r.ahead.data, ending, f)
		if r.dropAhead(did.Taken); err == nil && (len(did.Written) > 0 || did.Shut) {
			err = c.sendFromRead(did)
		}
		if did.Done || err != nil {
			return err
		}
		wait = false
		switch seen, left := r.load(), len(r.ahead.data); {
		case seen.interruption() != nil:
		case (first || did.Taken > 0) && (left > 0 || ending != sock.Open):
			// On TCP too, the event for what is there already may still come.
		case ending != sock.Open:
			r.pause(seen, nil)
		case left >= maxAhead:
			r.pause(seen, time.After(lookAgain))
		default:
			wait = true
		}
	}
}

// sendFromRead sends what the function of a raw read has written.
func (c *Conn) sendFromRead(did sock.Outcome) error {
	c.s.wr.enter()
	defer c.s.leaveWriter()
	if len(did.Written) > 0 && c.s.wr.has(shut) {
		return errBrokenPipe
	}
	return c.sendRaw(did)
}

// readAhead takes what has arrived, and returns what follows it. With wait, it waits until
// there is something new.
func (s *stream) readAhead(wait bool) (sock.Ending, error) {
	r, a := &s.rd, &s.rd.ahead
	r.timerFired() // the lifeline's timer may have ended a call before this one has fired
	if err := r.load().interruption(); err != nil {
		return sock.Open, err
	}
	r.lower(hasAhead)
	defer r.dropAhead(0)
	for asked := false; a.err == nil && len(a.data) < maxAhead; {
		if len(a.data) == cap(a.data) {
			a.data = slices.Grow(a.data, min(max(3*len(a.data), minAhead), maxAhead-len(a.data)))
		}
		room := a.data[len(a.data):min(cap(a.data), maxAhead)]
		ring, n, err := s.next(room, wait)
		if ring != nil {
			n = s.copyRing(room, ring)
		}
		switch a.data = a.data[:len(a.data)+n]; {
		case err == io.EOF:
			return sock.Ended, nil
		case isInterruption(err):
			return sock.Open, err
		case err != nil:
			a.err = err
		case n > 0:
			wait, asked = false, false
		case asked:
			return sock.Open, nil
		default:
			// The end of the stream follows that of the lifeline soon, whatever the peer does.
			wait, asked = s.askForNews() && len(a.data) == 0, true
		}
	}
	if a.err != nil {
		return sock.Aborted, nil
	}
	return sock.Open, nil
}

func isInterruption(err error) bool {
	return errors.Is(err, os.ErrDeadlineExceeded) || errors.Is(err, net.ErrClosed)
}

// askForNews finds what only a waiting reader would be told, and reports whether the lifeline
// has ended.
func (s *stream) askForNews() (ended bool) {
	r, in := &s.rd, sock.InputOf(s.lifeline)
	if r.has(lending) {
		return false
	}
	if r.lease != nil {
		if r.link.Poll(link.Arrived); in != (sock.Input{}) {
			r.raise(inputReady)
		}
	}
	return in.FIN || in.Reset
}
