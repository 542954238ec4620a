package fallback

import (
	"context"
	"net/netip"
	"sync"
	"time"
)

// hosts ends the requests to a host once no dial or connection is left that could use the
// answer. They last briefWait longer, so that a series of short connections gets one too.
type hosts struct {
	mu   sync.Mutex
	live map[netip.Addr]*host
}

type host struct {
	users  int
	timer  *time.Timer
	wanted context.Context
	end    context.CancelFunc
}

// join returns a context that lasts at least until leave is called, which must be once.
func (all *hosts) join(addr netip.Addr) (wanted context.Context, leave func()) {
	all.mu.Lock()
	defer all.mu.Unlock()
	h := all.live[addr]
	if h == nil {
		h = &host{}
		if h.wanted, h.end = context.WithCancel(context.Background()); all.live == nil {
			all.live = map[netip.Addr]*host{}
		}
		all.live[addr] = h
	}
	h.users++
	return h.wanted, func() { all.leave(addr, h) }
}

func (all *hosts) leave(addr netip.Addr, h *host) {
	all.mu.Lock()
	defer all.mu.Unlock()
	switch h.users--; {
	case h.users > 0:
	case h.timer != nil:
		h.timer.Reset(briefWait)
	default:
		h.timer = time.AfterFunc(briefWait, func() {
			all.mu.Lock()
			defer all.mu.Unlock()
			if h.users == 0 && all.live[addr] == h {
				delete(all.live, addr)
				h.end()
			}
		})
	}
}
