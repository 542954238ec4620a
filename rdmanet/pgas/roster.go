package pgas

import (
	"bytes"
	"fmt"
	"net/netip"
	"sync"
)

// roster is where the ranks listen. Rank 0 collects that, and the others are told.
type roster struct {
	root     netip.AddrPort // as this rank has reached it
	complete chan struct{}  // closed when directory has its final value

	mu        sync.Mutex
	directory *directory
	missing   int
}

func (r *roster) open(size int, at netip.AddrPort) {
	r.directory, r.missing = newDirectory(size), size-1
	// The others know better than rank 0 how to reach it.
	r.directory.set(0, netip.AddrPortFrom(netip.IPv4Unspecified(), at.Port()))
}

func (r *roster) enrol(rank Rank, at netip.AddrPort) verdict {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.missing == 0 {
		return groupFull
	}
	if r.directory.at(rank).Port() != 0 {
		return rankTaken
	}
	r.directory.set(rank, at)
	if r.missing--; r.missing == 0 {
		r.directory = r.directory.compact()
		close(r.complete)
	}
	return admitted
}

func (r *roster) receive(entries []byte, size int) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	d, ok := directoryOf(bytes.Clone(entries), size)
	if ok = ok && r.directory == nil; ok {
		r.directory = d
		close(r.complete)
	}
	return ok
}

// awaited says what the roster lacks.
func (r *roster) awaited() string {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.missing == 0 {
		return "not all ranks have come; rank 0 knows which"
	}
	var ranks []Rank
	for rank := Rank(0); int(rank) < r.directory.size() && len(ranks) < 16; rank++ {
		if r.directory.at(rank).Port() == 0 {
			ranks = append(ranks, rank)
		}
	}
	return fmt.Sprintf("%d of the ranks have not come, among them %v", r.missing, ranks)
}

// address may be called once the roster is complete.
func (r *roster) address(rank Rank) netip.AddrPort {
	at := r.directory.at(rank)
	switch {
	case rank == 0:
		return r.root
	case at.Addr().IsLoopback() && r.root.IsValid() && !r.root.Addr().IsLoopback():
		return netip.AddrPortFrom(r.root.Addr(), at.Port()) // it is on rank 0's host
	}
	return at
}
