package pgas

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// losses is the list of the ranks that have been declared lost. A rank goes through
// these steps, of which only the coordinator takes the second:
//
//	suspected  some rank finds its port closed, or has no answer for the timeout, and reports it
//	declared   the coordinator has no answer either, lists it, and tells all ranks
//	shut out   a rank has listed it, ended its connections, and listens to it no more
//	settled    every rank has shut it out, or is on the list itself
//
// A program gets a LostError only for a loss that is settled. So wherever the lost
// rank turns it is refused, and however soon the program exits, the others know why.
type losses struct {
	group *Group

	mu        sync.Mutex
	list      []message.Loss // only grows
	index     map[Rank]int
	inherited bool // another coordinator has been at work
	unreached int  // entries whose hosts were silent
	passed    uint64
	gone      map[Rank]bool // whose ports this rank has found closed
	waits     map[*context.CancelFunc]Rank
}

func (ls *losses) init(g *Group) {
	ls.group, ls.index, ls.gone, ls.waits = g, map[Rank]int{}, map[Rank]bool{}, map[*context.CancelFunc]Rank{}
}

// find returns a rank's entry, and the length of the list up to and with it.
func (ls *losses) find(rank Rank) (l message.Loss, length int, ok bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if i, ok := ls.index[rank]; ok {
		return ls.list[i], i + 1, true
	}
	return l, 0, false
}

func (ls *losses) has(rank Rank) bool {
	_, _, ok := ls.find(rank)
	return ok
}

func (ls *losses) first() (l message.Loss, ok bool) {
	if all := ls.since(0); len(all) > 0 {
		return all[0], true
	}
	return l, false
}

func (ls *losses) since(length int) []message.Loss {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return slices.Clip(ls.list[length:])
}

func (ls *losses) noteGone(rank Rank) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.gone[rank] = true
}

func (ls *losses) isGone(rank Rank) bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return ls.gone[rank]
}

func (ls *losses) isAbsent(rank Rank) bool { return ls.isGone(rank) || ls.has(rank) }

// isCutOff reports whether the hosts of most ranks have fallen silent. If they
// answer again, the fault was here. So this rank goes on, but tells none of them
// that it is lost, and they take this one for gone.
func (ls *losses) isCutOff() bool {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return 2*ls.unreached > ls.group.Size()
}

// lastPassed returns the last barrier that some rank is known to have passed.
func (ls *losses) lastPassed() uint64 {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	return max(ls.passed, ls.group.barrier.passed.Load())
}

// until returns a context that ends when a rank is declared lost.
func (ls *losses) until(parent context.Context, rank Rank) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(parent)
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if _, lost := ls.index[rank]; lost {
		cancel()
	}
	ls.waits[&cancel] = rank
	return ctx, func() {
		cancel()
		ls.mu.Lock()
		defer ls.mu.Unlock()
		delete(ls.waits, &cancel)
	}
}

// merge takes in the losses that a rank tells of, which is not lost itself.
func (ls *losses) merge(from Rank, p purpose, n message.Notice) {
	g := ls.group
	if slices.ContainsFunc(n.Losses, func(l message.Loss) bool { return Rank(l.Rank) == g.Rank() }) {
		g.expel(from)
		return
	}
	ls.mu.Lock()
	ls.passed = max(ls.passed, n.Passed)
	ls.inherited = ls.inherited || p == toTell || slices.ContainsFunc(n.Losses, func(l message.Loss) bool {
		_, known := ls.index[Rank(l.Rank)]
		return !known
	})
	ls.mu.Unlock()
	for _, l := range n.Losses {
		ls.add(l)
	}
}

// firstInherited returns the first entry, if another coordinator has been at work.
func (ls *losses) firstInherited() (l message.Loss, ok bool) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if !ls.inherited || len(ls.list) == 0 {
		return l, false
	}
	return ls.list[0], true
}

// add lists a rank, and starts to shut it out.
func (ls *losses) add(l message.Loss) {
	rank := Rank(l.Rank)
	ls.mu.Lock()
	if _, known := ls.index[rank]; !known {
		ls.index[rank], ls.list = len(ls.list), append(ls.list, l)
		if l.Cause == message.HostSilent {
			ls.unreached++
		}
		for cancel, awaited := range ls.waits {
			if awaited == rank {
				(*cancel)()
			}
		}
	}
	ls.mu.Unlock()
	ls.group.peers.drop(rank)
	ls.group.barrier.signal()
}

// expel ends this rank, which another counts as lost.
func (g *Group) expel(by Rank) {
	g.end(&LostError{Rank: g.Rank(), Missing: g.Rank(), cause: fmt.Sprintf("it is this one, which rank %d says has not answered within Config.Timeout", by)})
}
