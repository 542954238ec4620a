package conn

import (
	"cmp"
	"errors"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/ringbuf"
)

// move is a stream's passage to TCP.
type move struct {
	why      *reason.Error
	began    time.Time     // when the link last made progress, as far as is known
	replayed chan struct{} // the mover is done with the ring
	done     chan struct{} // and with the lifeline
}

func pathFailed(err error) *reason.Error {
	return &reason.Error{Code: reason.PathFailed, Cause: reason.Of(err).Cause}
}

func peerMoved(drained bool) *reason.Error {
	if drained {
		return reason.New(reason.Drained, "the peer asked for the move to TCP")
	}
	return pathFailed(errors.New("the peer moved to TCP"))
}

// MoveToTCP implements ledger.Stream.
func (s *stream) MoveToTCP(why *reason.Error) { s.startMove(why, 0) }

// startMove begins a move, unless the stream has left the rings. It does not block.
func (s *stream) startMove(why *reason.Error, stalled time.Duration) {
	m := &move{why: why, began: time.Now().Add(-stalled), replayed: make(chan struct{}), done: make(chan struct{})}
	if !s.move.CompareAndSwap(nil, m) {
		return
	}
	if !s.phase.CompareAndSwap(onRings, moving) {
		close(m.replayed)
		close(m.done)
		return
	}
	s.wr.raise(offRing)
	go s.guard(m.done)
	go func() {
		s.replay(why.Code == reason.Drained)
		close(m.replayed)
		s.resumeWrites()
		<-s.closing
		s.linger()
		close(m.done)
	}()
}

// moved reports the move once the peer has taken part in it. Until then a failed
// link may only mean that the peer has closed.
func (s *stream) moved(peer notice) {
	m := s.move.Load()
	why := m.why
	if peer.drained && why.Code != reason.Drained {
		why = peerMoved(true) // its disconnect came ahead of its notice
	}
	s.entry.Moved(why, time.Since(m.began))
}

// replay sends over the lifeline everything that may be missing from the peer's
// ring. It needs no answer: the peer drops what it already has.
func (s *stream) replay(drained bool) {
	w := &s.wr
	w.mu.Lock()
	s.publish()
	w.mu.Unlock()
	var patience time.Duration
	if drained {
		patience = s.patience() // the link still works
	}
	delivered := s.link.Flush(patience) != fabric.Unconfirmed
	s.link.Stop()

	w.mu.Lock()
	ok := s.refreshCredit()
	n := notice{kind: noticeMove, drained: drained, from: w.ring.Credited(), to: ringbuf.At(w.ring.Written())}
	if delivered {
		n.from = n.to.Pos()
	}
	if w.has(shut) {
		n.to = ringbuf.EndAt(n.to.Pos())
	}
	w.mu.Unlock()
	if !ok {
		return
	}

	_, err := s.writeLifeline(n.encode())
	for pos := n.from; err == nil && pos < n.to.Pos(); {
		var sent int
		sent, err = s.writeLifeline(s.size.Span(pos, n.to.Pos()).In(w.memory))
		pos += ringbuf.Pos(sent)
	}
	if err != nil {
		return
	}

	w.mu.Lock()
	defer w.mu.Unlock()
	w.caughtUp = true
	if w.has(shut) {
		_ = s.lifeline.CloseWrite()
	}
}

// resumeWrites lets writes follow the replay, once the peer has moved too. A
// notice that came after this process had closed and left would make the kernel
// reset the lifeline, and drop the writes that it still held.
func (s *stream) resumeWrites() {
	select {
	case <-s.closing:
	case <-s.watched:
		s.wr.mu.Lock()
		defer s.wr.mu.Unlock()
		if s.wr.caughtUp {
			s.wr.handOver()
			s.wr.raise(onLifeline)
		}
	}
}

// guard resets the connection when the peer's host has been silent for as long
// as keepalive allows. Keepalive itself rests while data is unacknowledged, and
// TCP_USER_TIMEOUT would drop a peer that is only slow to read.
func (s *stream) guard(done <-chan struct{}) {
	for {
		h := sock.HealthOf(s.lifeline)
		if h.KeepAlive > 0 && h.Silence > h.KeepAlive {
			s.reset(syscall.ETIMEDOUT)
		}
		select {
		case <-done:
			return
		case <-time.After(max(cmp.Or(h.KeepAlive, time.Minute)/10, 100*time.Millisecond)):
		}
	}
}
