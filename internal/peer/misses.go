package peer

import (
	"net/netip"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
)

const maxMisses = 4096

// Misses is a negative cache: servers or, with port zero, whole hosts that have not
// answered in time. One that refuses at once costs little to ask again, and is not kept.
// The zero value is empty.
type Misses struct {
	mu    sync.Mutex
	known table[netip.AddrPort, *miss]
}

// Backoff bounds the pause before a destination is asked again, which doubles.
type Backoff struct{ First, Longest time.Duration }

type miss struct {
	why            *reason.Error
	pause, longest time.Duration
	next           time.Time
}

// Add records a miss, unless it is known.
func (m *Misses) Add(d netip.AddrPort, why *reason.Error, b Backoff) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.known[d] != nil {
		return
	}
	for other := range m.known {
		if len(m.known) < maxMisses {
			break
		}
		delete(m.known, other)
	}
	m.known.put(d, &miss{why: why, pause: b.First, longest: b.Longest, next: time.Now().Add(b.First)})
}

// Recall returns the reason for a miss. When another try is due, it tells one caller.
func (m *Misses) Recall(d netip.AddrPort) (why *reason.Error, due bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.known[d]
	if known == nil {
		return nil, false
	}
	if due = time.Until(known.next) <= 0; due {
		known.pause = min(2*known.pause, known.longest)
		known.next = time.Now().Add(known.pause)
	}
	return known.why, due
}

// Forget records that a destination has answered.
func (m *Misses) Forget(d netip.AddrPort) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.known, d)
}
