package conn

import (
	"time"

	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// A direction is busy once it has made busyCalls or moved bulkBytes within busyWindow.
// A TLS handshake and one request take about half as many calls.
const (
	busyCalls  = 24
	bulkBytes  = 128 << 10
	busyWindow = time.Second
	// firstBytes of a direction go in sends of firstSend, so that a marker can go between two.
	firstBytes, firstSend = 4 << 20, 256 << 10
)

// meter finds out whether a direction is busy.
type meter struct {
	since        time.Time
	calls, bytes int
	held         time.Duration // how long the direction has waited for its first link
	paced        bool
}

// count takes the bytes that a call has moved by the lifeline. The caller has the turn.
func (s *stream) count(h *half, n int) {
	if n == 0 {
		return
	}
	if h.isOverflowing() {
		h.overflowCount.Add(uint64(n))
		return
	}
	if h.counts[transport.TCP].Add(uint64(n)); s.member.Needs()&peer.Activity == 0 {
		return
	}
	m := &h.meter
	if m.calls == 0 {
		m.since = time.Now()
	}
	if m.calls, m.bytes = m.calls+1, m.bytes+n; m.calls < busyCalls && m.bytes < bulkBytes {
		return
	}
	if m.calls, m.bytes = 0, 0; n >= bulkBytes || time.Since(m.since) < busyWindow {
		s.member.Busy()
	}
}

// hold keeps a bulk direction waiting while its first link is on its way, for a moment in
// all. Loopback moves megabytes in the time that the link takes, and its set-up would have
// to wait behind them.
func (s *stream) hold(h *half, needs peer.Needs) {
	m := &h.meter
	if s.member.Needs()&needs == 0 || m.held >= briefly || h.counts[transport.TCP].Load() < bulkBytes || h.isHurried() {
		return
	}
	began, timeout := time.Now(), time.NewTimer(briefly-m.held)
	defer timeout.Stop()
	for h.lower(changed); s.awaitsLink(needs); h.lower(changed) {
		if f := h.load() &^ changed; f&(closed|expired|shut|broken) != 0 || h.pause(f, timeout.C) {
			break
		}
	}
	m.held += time.Since(began)
}

// A reader that is reading has taken more than its socket's first buffer after readingAfter.
const readingAfter, firstBuffer = 2 * time.Millisecond, 192 << 10

// pace keeps a bulk writer from running far ahead of a reader on this host, for a moment in
// which that may call. All that the socket has taken by then goes by TCP. The kernel still
// has enough to send, so a reader that reads waits no longer. One that does not cannot call.
func (s *stream) pace() {
	w := &s.wr
	if w.meter.paced || s.member.Needs()&peer.Caller == 0 || w.counts[transport.TCP].Load() < 2*firstSend {
		return
	}
	if w.meter.paced = true; w.isHurried() || !sock.LimitUnsent(s.lifeline, 0, 2*firstSend) {
		return
	}
	lift := func() { sock.LimitUnsent(s.lifeline, 2*firstSend, 0) }
	time.AfterFunc(readingAfter, func() {
		if sock.ProgressOf(s.lifeline).AtLeast > s.rd.counts[transport.TCP].Load()+firstBuffer {
			time.AfterFunc(briefly, lift)
		} else {
			lift()
		}
	})
}

// isHurried reports whether a brief wait would take much of the time until the deadline.
func (h *half) isHurried() bool {
	left, ok := h.timeLeft()
	return ok && left < 4*briefly
}

func (s *stream) awaitsLink(needs peer.Needs) bool {
	if needs &= s.member.Needs(); needs != peer.Link {
		return needs != 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.path.Writer.State() == path.Framed && s.writable() == nil
}
