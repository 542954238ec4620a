package fallback

import (
	"net/netip"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/transport"
)

// destination is a server or, with port zero, a whole host.
type destination struct {
	kind transport.Kind
	addr netip.AddrPort
}

func hostOf(kind transport.Kind, ip netip.Addr) destination {
	return destination{kind: kind, addr: netip.AddrPortFrom(ip, 0)}
}

// backoff returns the pause that follows the given one. A silent host is asked
// again in the background, so that can be often. A server can be tried only with
// a real connection, whose dial pays for it.
func (d destination) backoff(last time.Duration) time.Duration {
	if d.addr.Port() == 0 {
		return min(max(2*last, time.Second), 30*time.Second)
	}
	return min(max(4*last, 5*time.Second), 10*time.Minute)
}

const maxMisses = 4096

// misses are the destinations where set-up was slow to fail. One
// that refuses at once costs little to ask again, and is not kept.
type misses struct {
	mu    sync.Mutex
	known map[destination]*miss
}

type miss struct {
	why   *reason.Error
	pause time.Duration
	next  time.Time
}

// add records a miss, and reports whether it is new.
func (m *misses) add(d destination, why *reason.Error) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.known[d] != nil {
		return false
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
	pause := d.backoff(0)
	m.known[d] = &miss{why: why, pause: pause, next: time.Now().Add(pause)}
	return true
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
		known.pause = d.backoff(known.pause)
		known.next = time.Now().Add(known.pause)
	}
	return known.why, due
}

// skip returns the reason for a miss, unless the caller is to try again.
func (m *misses) skip(d destination) *reason.Error {
	if why, due := m.recall(d); !due {
		return why
	}
	return nil
}

func (m *misses) forget(d destination) {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.known, d)
}
