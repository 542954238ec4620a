package conn

import (
	"time"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// Pages of a shared ring stay resident once they are touched. So a writer that finds its ring
// empty begins again at the first page, and gives back those that it has not needed lately.
// It keeps within a window at the ring's start, which grows as far as the budget allows.
const (
	// rewindEvery is how far a writer goes between two looks at whether the ring is empty,
	// each of which takes a cache line from the reader. Messages of up to 1 KiB then stay in the
	// first page: with 12 KiB, 1,000 new HTTP connections spent twice as long in page faults.
	rewindEvery = 3 << 10
)

// pages is what a writer knows of its ring's memory. Its turn guards it.
type pages struct {
	nextLook ringbuf.Pos
	missed   bool        // the last look has found bytes in the ring
	read     uint64      // how much the stream had read from rings by then
	touched  int         // how far into the ring it has written since the last trim
	lately   int         // and since the timer was set, as of the last rewind
	seen     ringbuf.Pos // the position when the timer was set
	timer    *time.Timer
	delay    time.Duration // zero while the timer is not set
}

// rewindIfEmpty is called before a write is begun.
func (s *stream) rewindIfEmpty() {
	w, p := &s.wr, &s.wr.pages
	if w.lease == nil || w.link.origin == nil || w.ring.Written() < p.nextLook && (!p.missed || !s.peerSeemsDone()) {
		return
	}
	if s.refreshCredit() && w.ring.IsEmpty() {
		s.rewind()
	} else {
		p.nextLook, p.missed, p.read = w.ring.Written()+rewindEvery, true, s.readFromRings()
	}
}

// peerSeemsDone reports whether the peer has answered since the last look, or sleeps. Looks by
// distance alone would fall on the same part of each message that is written in parts, and so
// never find the ring empty.
func (s *stream) peerSeemsDone() bool {
	return s.readFromRings() != s.wr.pages.read || s.wr.lease.ReaderSleeps()
}

func (s *stream) readFromRings() uint64 { return s.rd.counts[transport.SharedMemory].Load() }

// rewind tells the reader of the new origin before any byte that depends on it.
func (s *stream) rewind() {
	w, p := &s.wr, &s.wr.pages
	p.lately = max(p.lately, w.ring.Reach(p.seen))
	p.touched = max(p.touched, p.lately)
	w.ring.Rewind()
	w.link.origin.Store(uint64(w.ring.Written()))
	p.nextLook, p.missed = w.ring.Written()+rewindEvery, false
}

// passWindowsEnd makes room, unless the reader must first empty the ring.
func (s *stream) passWindowsEnd(want int) bool {
	ring := &s.wr.ring
	if (!ring.IsEmpty() || want > ring.Window()) && s.widen(want) {
		return true
	}
	if !ring.IsEmpty() {
		return false
	}
	s.rewind()
	return true
}

// widen makes room for want more bytes past the window's end, if the budget allows.
func (s *stream) widen(want int) bool {
	w := &s.wr
	l, now := w.lease, w.ring.Window()
	for _, window := range [...]int{max(2*now, now+want), now + link.FirstWindow} {
		if window = min(window, len(l.Out)); window > now && l.Resize(window) {
			l.window, w.pages.touched = window, window
			w.ring.SetWindow(window)
			return true
		}
	}
	return false
}

// shrink gives back the pages of a ring that is empty, and that nobody else can write to.
func (l *lease) shrink() {
	l.Trim(l.Out)
	l.Resize(link.FirstWindow)
	l.window = link.FirstWindow
}

func (s *stream) armTrim() { s.trimIn(s.member.Timing().Trim) }

// putOffTrim looks less often at a ring that stays unread.
func (s *stream) putOffTrim() { s.trimIn(min(2*s.wr.pages.delay, 4*s.member.Timing().Trim)) }

func (s *stream) trimIn(delay time.Duration) {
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
	return w.pages.delay == 0 && w.ring.Written()+ringbuf.Pos(n) > w.pages.seen
}

// trim gives the ring's pages back if it is empty, and has lately needed far fewer.
func (s *stream) trim() {
	w, p := &s.wr, &s.wr.pages
	w.turn.Lock()
	defer s.leaveWriter()
	if w.lease == nil && w.overflowed != nil && w.overflowed.Direct() && !w.has(closed|broken) {
		s.trimAfterOverflow()
		return
	}
	if w.lease == nil || !w.link.isDirect() || w.has(closed|broken) || !s.refreshCredit() {
		p.delay = 0
		return
	}
	idle := w.ring.Written() == p.seen
	if w.busy || !w.ring.IsEmpty() {
		if idle {
			s.putOffTrim()
		} else {
			s.armTrim()
		}
		return
	}
	if s.rewind(); p.touched > 2*p.lately {
		w.lease.shrink()
		w.ring.SetWindow(w.lease.window)
		p.touched = 0
	}
	if p.delay = 0; !idle {
		s.armTrim()
	}
}

// trimAfterOverflow waits until the reader has finished the run. mu keeps the lease from
// being released meanwhile.
func (s *stream) trimAfterOverflow() {
	l, p := s.wr.overflowed, &s.wr.pages
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case l.isWritable():
		l.shrink()
		p.delay, p.touched = 0, 0
	case l.writing == unused:
		s.putOffTrim()
	default:
		p.delay = 0
	}
}
