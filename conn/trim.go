package conn

import (
	"time"

	"github.com/go-rdma/rdma/ringbuf"
)

// Pages of a shared ring stay resident once they are touched, and a stream walks
// over all of them. So a writer that falls idle gives them back.
const (
	trimAfter = 8 << 10 // bytes written since the last time
	trimDelay = time.Second
)

type trimmer struct {
	timer *time.Timer
	armed bool
	delay time.Duration
	at    ringbuf.Pos // the position at the last trim
	seen  ringbuf.Pos // the position when the timer was set
}

func (s *stream) armTrim(delay time.Duration) {
	t := &s.wr.trim
	t.armed, t.delay, t.seen = true, delay, s.wr.ring.Written()
	if t.timer == nil {
		t.timer = time.AfterFunc(delay, s.trimIfIdle)
	} else {
		t.timer.Reset(delay)
	}
}

func (s *stream) trimIfIdle() {
	w := &s.wr
	w.turn.Lock()
	defer s.leaveWriter()
	switch written := w.ring.Written(); {
	case w.lease == nil || !w.lease.Direct() || w.has(closed|broken) || !s.refreshCredit():
		w.trim.armed = false
	case written != w.trim.seen:
		s.armTrim(trimDelay)
	case written != w.ring.Credited():
		s.armTrim(min(2*w.trim.delay, time.Minute))
	default:
		w.lease.Trim(w.lease.Out)
		w.trim.armed, w.trim.at = false, written
	}
}
