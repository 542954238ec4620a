package conn

import (
	"cmp"
	"errors"
	"syscall"
	"time"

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

// replay sends everything that the peer has not credited over the lifeline, and
// then lets writes follow it there. It needs no answer: the peer drops what it
// already has.
func (s *stream) replay(drained bool) {
	s.link.Stop()
	w := &s.wr
	w.mu.Lock()
	ok := s.refreshCredit()
	n := notice{kind: noticeMove, drained: drained, from: w.ring.Credited(), to: ringbuf.At(w.ring.Written())}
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
	if w.has(shut) {
		_ = s.lifeline.CloseWrite()
	}
	w.handOver()
	w.raise(replayed)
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
