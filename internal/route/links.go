package route

import (
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
)

// memoLife is how long an answer about a link is kept. [Check] uses none of
// them, so a stale one never lets a stream onto RDMA.
const memoLife = time.Minute

// memo keeps answers that dials to plain servers and plain clients would
// otherwise each pay for.
type memo[K comparable] struct {
	mu      sync.Mutex
	expires time.Time
	known   map[K]*reason.Error
}

// get returns what find says of key. An error is no reason, and is not kept.
func (m *memo[K]) get(key K, find func() (*reason.Error, error)) *reason.Error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if now := time.Now(); now.After(m.expires) {
		m.known, m.expires = map[K]*reason.Error{}, now.Add(memoLife)
	}
	why, ok := m.known[key]
	if !ok {
		var err error
		if why, err = find(); err != nil {
			return nil
		}
		m.known[key] = why
	}
	return why
}

var tunnels memo[sock.LinkIndex]

// tunnelAt returns a reason if the link is a tunnel, or sends through one.
func tunnelAt(index sock.LinkIndex) *reason.Error {
	return tunnels.get(index, func() (*reason.Error, error) {
		links, err := linksFrom(index)
		return tunnelIn(links), err
	})
}

type entrance struct {
	addr netip.Addr
	link sock.LinkIndex
}

var detours memo[entrance]

// ExplainArrival returns a reason if an accepted connection came in by a way
// that rules RDMA out. A client that can see this does not ask for RDMA, and so
// cannot send its own reason.
func ExplainArrival(tcp *net.TCPConn, s *settings.Settings) *reason.Error {
	ends := sock.Ends(tcp)
	local, remote := ends.Local.Addr(), ends.Remote.Addr()
	if s.RDMAAddr(local) != local || s.RDMAAddr(remote) != remote {
		return nil
	}
	came := sock.Arrival(tcp)
	if came == 0 {
		return nil
	}
	if why := tunnelAt(came); why != nil {
		return why
	}
	return detours.get(entrance{local, came}, func() (*reason.Error, error) { return detour(local, came) })
}

// detour returns a reason if packets for addr come by another link than its own.
func detour(addr netip.Addr, came sock.LinkIndex) (*reason.Error, error) {
	home, err := homeOf(addr)
	if err != nil || home == came {
		return nil, err
	}
	var names []string
	for _, index := range []sock.LinkIndex{came, home} {
		link, err := sock.LinkOf(index)
		if err != nil || link.Loopback || link.Kind == "dummy" {
			return nil, err // an address on these has no way of its own
		}
		names = append(names, link.Name)
	}
	return refuse(reason.OtherRoute, "TCP came in by %s, and %v is on %s", names[0], addr, names[1]), nil
}
