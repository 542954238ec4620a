package pgas

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

const (
	// fanOut is how many children a rank has in the tree.
	fanOut = 4
	// probeEvery is how often a barrier looks whether the rank that it waits for is lost.
	probeEvery = 100 * time.Millisecond
)

// barrier runs on a tree. A rank arrives at its parent once its children have
// arrived, and rank 0 releases them all the way down. Barriers count from one, so a
// message can be repeated. Every rank hears of a loss, with the last barrier that
// somebody had passed. All had arrived at that one, so it holds, and later ones fail.
type barrier struct {
	group  *Group
	turn   chan struct{} // held by the caller
	passed atomic.Uint64 // by this rank
	broken error         // what the next barrier has failed with for good; under turn

	mu      sync.Mutex
	changed chan struct{}
	heard   map[Rank]uint64 // the last barrier that a child arrived at, or the parent released
}

func (b *barrier) init(g *Group) {
	b.group, b.heard = g, map[Rank]uint64{}
	b.turn, b.changed = make(chan struct{}, 1), make(chan struct{}, 1)
}

func (b *barrier) parent() Rank { return (b.group.Rank() - 1) / fanOut }

func (b *barrier) children() (all []Rank) {
	first := b.group.Rank()*fanOut + 1
	for r := first; r < first+fanOut && int(r) < b.group.Size(); r++ {
		all = append(all, r)
	}
	return all
}

// Barrier returns once every rank has called it as often as this one. Each first
// waits for its own operations, so all that were started before are then done. It
// returns a [*LostError] for good once any rank is lost. Otherwise it passes the
// barrier, and then returns what [Group.Flush] would.
//
// If ctx ends first, the others may or may not have passed. The next call goes on
// with the same barrier. A rank that has passed still lets those go that wait for it.
func (g *Group) Barrier(ctx context.Context) error {
	b := &g.barrier
	select {
	case b.turn <- struct{}{}:
		defer func() { <-b.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if err := cmp.Or(g.closedError(), g.operations.await(ctx)); err != nil {
		return err
	}
	if b.broken != nil {
		return b.broken
	}
	if err := g.blame(ctx, b.pass(ctx, b.passed.Load()+1)); err != nil {
		if errors.Is(err, ErrRankLost) {
			b.broken = err
		}
		return err
	}
	return g.operations.report()
}

func (b *barrier) pass(ctx context.Context, number uint64) error {
	if err := b.await(ctx, number, b.children()); err != nil {
		return err
	}
	if b.group.Rank() != 0 {
		if err := b.tell(ctx, b.parent(), message.Arrive, number); err != nil {
			return err
		}
		if err := b.await(ctx, number, []Rank{b.parent()}); err != nil {
			return err
		}
	}
	b.passed.Store(number)
	var releases tasks.Group
	errs := make([]error, fanOut)
	for i, child := range b.children() {
		releases.Go(func() { errs[i] = b.tell(b.group.ctx, child, message.Release, number) })
	}
	releases.Wait()
	return cmp.Or(errs...)
}

// tell ignores a rank that is absent, since one that has passed may leave before it
// answers. If this rank lacks the means to connect, it tries again, since the other
// would wait for ever. So it does a few times if the connection fails.
func (b *barrier) tell(ctx context.Context, rank Rank, op message.Op, number uint64) error {
	for failures := 0; ; {
		_, _, err := b.group.request(ctx, rank, &message.Request{Op: op, A: number})
		if _, absent := absentRank(err); err == nil || absent {
			return nil
		}
		if errors.Is(err, ErrUnreachable) {
			if failures++; failures == 3 {
				return err
			}
		}
		if err := sleep(ctx, probeEvery); err != nil || b.group.ctx.Err() != nil {
			return cmp.Or(b.group.closedError(), err)
		}
	}
}

// missing returns those of the ranks that have not been heard from.
func (b *barrier) missing(number uint64, ranks []Rank) []Rank {
	b.mu.Lock()
	defer b.mu.Unlock()
	return slices.DeleteFunc(ranks, func(r Rank) bool { return b.heard[r] >= number })
}

func (b *barrier) await(ctx context.Context, number uint64, ranks []Rank) error {
	g := b.group
	ticker := time.NewTicker(probeEvery)
	defer ticker.Stop()
	for absent := map[Rank]error{}; ; {
		if first, ok := g.losses.first(); ok {
			if number <= max(g.losses.lastPassed(), b.released()) {
				return nil
			}
			return absentError{Rank(first.Blamed)}
		}
		if ranks = b.missing(number, ranks); len(ranks) == 0 {
			return nil
		}
		for _, r := range ranks {
			if absent[r] != nil {
				return absent[r]
			}
		}
		select {
		case <-b.changed:
		case <-ticker.C:
			for _, r := range ranks {
				absent[r] = g.peers.monitor(r)
			}
		case <-ctx.Done():
			return ctx.Err()
		case <-g.ctx.Done():
			return g.closedError()
		}
	}
}

// released returns the last barrier that the parent has released.
func (b *barrier) released() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.heard[b.parent()]
}

func (b *barrier) hear(from Rank, number uint64) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.heard[from] = max(b.heard[from], number)
	b.signal()
}

func (b *barrier) signal() {
	select {
	case b.changed <- struct{}{}:
	default:
	}
}
