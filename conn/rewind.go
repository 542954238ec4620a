package conn

import (
	"time"

	"github.com/go-rdma/rdma/ringbuf"
)

// Pages of a shared ring stay resident once they are touched. So a writer that finds its ring
// empty begins again at the first page, and gives back those that it has not needed lately.
const (
	// rewindEvery is how far a writer goes between two looks at whether the ring is empty,
	// each of which takes a cache line from the reader.
	rewindEvery = 12 << 10
	// kept is how much of an idle ring is not worth giving back.
	kept      = 8 << 10
	trimDelay = time.Second
)

// pages is what a writer knows of its ring's memory. Its turn guards it.
type pages struct {
	nextLook ringbuf.Pos
	touched  int         // how far into the ring it has written since the last trim
	lately   int         // and since the timer was set, as of the last rewind
	seen     ringbuf.Pos // the position when the timer was set
	timer    *time.Timer
	delay    time.Duration // zero while the timer is not set
}

// rewindIfEmpty is called before a write is begun.
func (s *stream) rewindIfEmpty() {
	w := &s.wr
	if w.lease == nil || w.ring.Written() < w.pages.nextLook || w.lease.OutOrigin == nil {
		return
	}
	if w.pages.nextLook = w.ring.Written() + rewindEvery; s.refreshCredit() && w.ring.IsEmpty() {
		s.rewind()
	}
}

// rewind tells the reader of the new origin before any byte that depends on it.
func (s *stream) rewind() {
	w, p := &s.wr, &s.wr.pages
	p.lately = max(p.lately, w.ring.Reach(p.seen))
	p.touched = max(p.touched, p.lately)
	w.ring.Rewind()
	w.lease.OutOrigin.Store(uint64(w.ring.Written()))
	p.nextLook = w.ring.Written() + rewindEvery
}

func (s *stream) armTrim(delay time.Duration) {
	p := &s.wr.pages
	p.touched = max(p.touched, s.wr.ring.Reach(0))
	if p.delay, p.lately, p.seen = delay, 0, s.wr.ring.Written(); p.timer == nil {
		p.timer = time.AfterFunc(delay, s.trim)
	} else {
		p.timer.Reset(delay)
	}
}

// needsTrim reports whether the timer should be set once n more bytes have been written.
func (w *writer) needsTrim(n int) bool {
	return w.pages.delay == 0 && w.ring.Written()+ringbuf.Pos(n)-w.pages.seen > kept
}

// trim gives the ring's pages back if it is empty, and has lately needed far fewer.
func (s *stream) trim() {
	w, p := &s.wr, &s.wr.pages
	w.turn.Lock()
	defer s.leaveWriter()
	if w.lease == nil || !w.lease.Direct() || w.has(closed|broken) || !s.refreshCredit() {
		p.delay = 0
		return
	}
	idle := w.ring.Written() == p.seen
	if w.busy || !w.ring.IsEmpty() {
		if idle {
			s.armTrim(min(2*p.delay, time.Minute))
		} else {
			s.armTrim(trimDelay)
		}
		return
	}
	if s.rewind(); p.touched > 2*p.lately {
		w.lease.Trim(w.lease.Out)
		p.touched = 0
	}
	if p.delay = 0; !idle {
		s.armTrim(trimDelay)
	}
}
