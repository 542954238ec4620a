package rdma

import (
	"net/netip"
	"sync"
	"sync/atomic"
)

// pathKey names the way from one device to one host.
type pathKey struct {
	device string
	host   netip.Addr
}

// path is what the links on one such way share. It lets a watchdog tell a long
// queue, behind which some link still gets completions, from a cut.
type path struct {
	pulse atomic.Uint64 // batches of completions so far
	leave func()        // each link calls it once
	links int           // under the lock of paths
}

// paths are those that have links. The zero value is ready.
type paths struct {
	mu    sync.Mutex
	known map[pathKey]*path
}

func (ps *paths) join(key pathKey) *path {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.known[key]
	if p == nil {
		if ps.known == nil {
			ps.known = map[pathKey]*path{}
		}
		p = &path{leave: func() { ps.leave(key) }}
		ps.known[key] = p
	}
	p.links++
	return p
}

func (ps *paths) leave(key pathKey) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	p := ps.known[key]
	if p.links--; p.links == 0 {
		delete(ps.known, key)
	}
}
