package conn

import (
	"time"

	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/transport"
)

// A direction is busy once it has made busyCalls or moved bulkBytes within busyWindow.
// A TLS handshake and one request take about half as many calls.
const (
	busyCalls  = 24
	bulkBytes  = 256 << 10
	busyWindow = time.Second
	// firstBytes of a direction go in sends of bulkBytes, so that a marker can go between two.
	firstBytes = 4 << 20
)

// meter finds out whether a direction is busy.
type meter struct {
	since        time.Time
	calls, bytes int
	held         time.Duration // how long the direction has waited for its first link
}

// count takes the bytes that a call has moved by the lifeline. The caller has the turn.
func (s *stream) count(h *half, n int) {
	if n == 0 {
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
	if s.member.Needs()&needs == 0 || m.held >= briefly || h.counts[transport.TCP].Load() < bulkBytes {
		return
	}
	began, timeout := time.Now(), time.NewTimer(briefly-m.held)
	defer timeout.Stop()
	for h.heed(); s.awaitsLink(needs); h.heed() {
		if f := h.load() &^ changed; f&(closed|expired|shut|broken) != 0 || h.pause(f, timeout.C) {
			break
		}
	}
	m.held += time.Since(began)
}

func (s *stream) awaitsLink(needs peer.Needs) bool {
	if needs &= s.member.Needs(); needs != peer.Link {
		return needs != 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.path.Writer.State() == path.Framed && s.writable() == nil
}
