package conn

import (
	"errors"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/ringbuf"
)

// maxLinger is how long a closed connection that has moved keeps its lifeline
// open for a slow reader. After that the kernel goes on alone.
const maxLinger = time.Minute

var (
	errLingerZero  = errors.New("closed with a linger time of zero")
	errUnconfirmed = errors.New("the peer's device did not confirm the last bytes before Close")
)

// close fails all calls and sees the outgoing stream to safety. It reports
// whether the stream was open. The watcher frees what is left.
func (s *stream) close() bool {
	if !s.rd.close() {
		return false
	}
	s.wr.close()
	if s.resetOnClose.Load() {
		s.reset(errLingerZero)
		s.wr.raise(shut)
	} else {
		s.finish()
	}
	s.entry.Closed()
	close(s.closing)
	return true
}

// finish ends the stream and waits until its tail would survive an exit of this
// process. It waits for the peer's device or kernel, never its application, and
// only as long as they keep answering.
func (s *stream) finish() {
	patience, onTCP := s.patience(), s.wr.has(onLifeline)
	s.endStream()
	if onTCP {
		s.discardInput()
		return
	}
	delivery := s.link.Flush(patience)
	switch {
	case delivery == fabric.Unconfirmed || !s.phase.CompareAndSwap(onRings, over):
		s.startMove(pathFailed(errUnconfirmed), patience)
		s.awaitReplay(patience)
		s.discardInput()
	case delivery == fabric.AllDelivered:
		sock.Reset(s.lifeline) // spares the port TIME_WAIT
	default:
		// Only the end marker is in doubt, so the lifeline repeats it. Closing
		// an idle connection to a dead host thus takes no time. The peer
		// answers with a reset.
		end := s.wr.ring.Written()
		_, _ = s.writeLifeline(notice{kind: noticeClosed, from: end, to: ringbuf.EndAt(end)}.encode())
		_ = s.lifeline.Close()
	}
}

// patience is how long to wait for a peer's device or kernel that does not answer.
func (s *stream) patience() time.Duration { return min(s.settings.StallTimeout/2, 2*time.Second) }

// discardInput throws away what the application has left unread on the lifeline.
// Closing a socket with unread input resets it and destroys unsent output.
func (s *stream) discardInput() {
	if isClosed(s.watched) {
		sock.Discard(s.lifeline)
	}
}

// awaitReplay waits until the peer's kernel has all that the mover sends.
func (s *stream) awaitReplay(patience time.Duration) {
	m := s.move.Load()
	for last, deadline := -1, time.Now().Add(patience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		replayed := isClosed(m.replayed)
		h := sock.HealthOf(s.lifeline)
		if h.Closed || replayed && h.Unacked == 0 {
			return
		}
		if h.Unacked != last {
			last, deadline = h.Unacked, time.Now().Add(patience)
		}
	}
}

// linger closes the lifeline of a stream that has moved, once its output is safe.
func (s *stream) linger() {
	deadline := time.Now().Add(maxLinger)
	for pause := time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		s.discardInput()
		if sock.HealthOf(s.lifeline).Unacked == 0 || time.Now().After(deadline) {
			break
		}
		time.Sleep(pause)
	}
	_ = s.lifeline.Close()
}

// release unmaps the rings, once the device, the mover and the last call have
// all left them. Later calls see closed before they touch anything.
func (s *stream) release() {
	s.link.Stop()
	if m := s.move.Load(); m != nil {
		<-m.replayed
	}
	s.rd.mu.Lock()
	defer s.rd.mu.Unlock()
	s.wr.enter()
	defer s.wr.mu.Unlock()
	if s.wr.trim.timer != nil {
		s.wr.trim.timer.Stop()
	}
	s.link.Free()
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
