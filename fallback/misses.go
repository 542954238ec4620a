package fallback

import (
	"net/netip"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
)

// destination is a server or, with port zero, a whole host on RDMA.
type destination struct{ addr netip.AddrPort }

// The pause before a silent host is asked again doubles between these bounds.
const (
	minPause = time.Second
	maxPause = 30 * time.Second
)

const maxMisses = 4096

// misses is the negative cache: destinations that did not answer in time. One that
// refuses at once costs little to ask again, and is not kept.
type misses struct {
	mu    sync.Mutex
	known map[destination]*miss
}

type miss struct {
	why   *reason.Error
	pause time.Duration
	next  time.Time
}

func (m *misses) add(d destination, why *reason.Error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.known[d] != nil {
		return
	}
	if m.known == nil {
		m.known = map[destination]*miss{}
	}
	for other := range m.known {
		if len(m.known) < maxMisses {
			break
		}
		delete(m.known, other)
	}
	m.known[d] = &miss{why: why, pause: minPause, next: time.Now().Add(minPause)}
}

// recall returns the reason for a miss. When another try is due, it tells one caller.
func (m *misses) recall(d destination) (why *reason.Error, due bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	known := m.known[d]
	if known == nil {
		return nil, false
	}
	if due = time.Until(known.next) <= 0; due {
		known.pause = min(2*known.pause, maxPause)
		known.next = time.Now().Add(known.pause)
	}
	return known.why, due
}

func (m *misses) forget(d destination) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.known, d)
}
