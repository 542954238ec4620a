package conn

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/atomics"
	"github.com/go-rdma/rdma/internal/sock"
)

// A raw write's function counts its bytes as written once the stand-in has them, so neither a
// deadline nor Close may come between that and the stream. The stand-in is therefore given only
// the room that the lifeline has, to which a full ring overflows.

// rawWrites keeps Close and CloseWrite from doing so. Each side stores before it looks at the
// other's field.
type rawWrites struct {
	active atomic.Bool   // the function is running, or its bytes are being sent
	ending atomic.Uint32 // flags that the writer is about to get, or that a failed send implies
}

// finishRawWrite lets a raw write send what its function has written, before f is raised.
func (c *Conn) finishRawWrite(f flags) {
	if atomics.OrUint32(&c.raw.ending, uint32(f)); !c.raw.active.Load() {
		return
	}
	for began := time.Now(); c.raw.active.Load() && time.Since(began) < c.s.patience(); {
		time.Sleep(50 * time.Microsecond)
	}
}

// rawWrite calls f at once, and then whenever the stream has new room, until it is done.
func (c *Conn) rawWrite(f func(fd uintptr) bool) error {
	s, w := c.s, &c.s.wr
	w.enter()
	defer s.leaveWriter()
	for first := true; ; first = false {
		w.timerFired() // the lifeline's timer may have ended a wait before this one has fired
		if s.reviewRun(); w.owes {
			s.secure()
		}
		seen, room := w.load()&^changed, sock.RoomOf(s.lifeline)
		if room == sock.NoWrites && seen&(shut|broken) == 0 && !w.has(shut) {
			w.raise(broken) // a link may not have heard of the reset yet
			seen |= broken
		}
		did, err := c.offerRoom(room, f)
		switch {
		case did.Done || err != nil:
			return err
		case len(did.Written) > 0, first && room != 0:
		case room != 0, seen.writeError() != nil:
			w.pause(seen, nil)
		case w.lease == nil:
			sock.AwaitRoom(s.lifeline)
		default: // the lifeline does not have the deadline
			w.pause(seen, time.After(lookAgain))
		}
	}
}

// offerRoom calls f once, and sends what it has written.
func (c *Conn) offerRoom(room int, f func(fd uintptr) bool) (sock.Outcome, error) {
	c.raw.active.Store(true)
	defer c.raw.active.Store(false)
	state := c.s.wr.load() | flags(c.raw.ending.Load())
	if err := state.interruption(); err != nil {
		return sock.Outcome{}, err
	}
	if state.writeError() != nil {
		room = sock.NoWrites
	}
	did, err := sock.ShowRoom(room, f)
	if err != nil {
		return did, err
	}
	return did, c.sendRaw(did)
}

// sendRaw does to the stream what a function has done to a stand-in. The caller has the turn.
func (c *Conn) sendRaw(did sock.Outcome) error {
	s, w := c.s, &c.s.wr
	if len(did.Written) > 0 {
		err := s.fillWhole(did.Written)
		switch s.secure(); {
		case err == nil:
		case errors.Is(err, net.ErrClosed), w.has(shut):
			s.reset(err) // the stream has been cut short
			return err
		default: // as on TCP, the next write tells that the peer has gone
			atomics.OrUint32(&c.raw.ending, uint32(broken))
		}
	}
	if did.Shut {
		w.raise(shut)
		w.notify()
	}
	return nil
}

// fillWhole is fill without a deadline. Once that has passed it waits for no reader of a ring.
func (s *stream) fillWhole(p []byte) error {
	w := &s.wr
	n, err := s.fill(p)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		return err
	}
	deadline := w.suspendDeadline()
	defer func() { w.resumeDeadline(deadline) }()
	for p = p[n:]; len(p) > 0; p = p[n:] {
		piece := p
		if s.secure(); w.lease != nil && s.refreshCredit() {
			if space := w.ring.Space().Length; space > 0 {
				piece = p[:min(len(p), space)]
			} else if !w.lease.Claimed() && s.isConfirmed() {
				s.overflow()
			}
		}
		if n, err = s.fill(piece); errors.Is(err, os.ErrDeadlineExceeded) {
			deadline = w.suspendDeadline() // the program has set another
		} else if err != nil {
			return err
		}
	}
	return nil
}
