package pgas

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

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
// message can be repeated. A loss is told to all neighbours in the tree, and by
// them to theirs.
type barrier struct {
	group  *Group
	turn   chan struct{} // held by the caller
	passed uint64        // its own

	mu      sync.Mutex
	changed chan struct{}
	heard   map[Rank]uint64 // the last barrier that a child arrived at, or the parent released
	loss    *LostError
	from    uint64        // the first barrier that the loss breaks
	told    chan struct{} // closed when the neighbours know
}

func (b *barrier) init(g *Group) {
	b.group, b.heard = g, map[Rank]uint64{}
	b.turn, b.changed, b.told = make(chan struct{}, 1), make(chan struct{}, 1), make(chan struct{})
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
	err := b.pass(ctx, b.passed+1)
	if lost, ok := errors.AsType[*LostError](err); ok {
		// Were this rank to exit before the others know, they would name it instead.
		lost = b.breakFrom(b.passed+1, lost)
		select {
		case <-b.told:
		case <-ctx.Done():
		}
		return lost
	}
	if err != nil {
		return err
	}
	b.passed++
	return g.operations.report()
}

func (b *barrier) pass(ctx context.Context, number uint64) error {
	g := b.group
	if err := b.await(ctx, number, b.children()); err != nil {
		return err
	}
	if g.Rank() != 0 {
		// A parent that has released this rank may leave before it answers.
		if _, err := g.call(ctx, b.parent(), &message.Request{Op: message.Arrive, A: number}); err != nil && !errors.Is(err, ErrRankLost) {
			return err
		}
		if err := b.await(ctx, number, []Rank{b.parent()}); err != nil {
			return err
		}
	}
	b.tell(b.children(), message.Request{Op: message.Release, A: number})
	return nil
}

// tell ignores a rank that is lost, which the next barrier finds. If this rank lacks
// the means to connect, it tries again, since the other would wait for ever.
func (b *barrier) tell(ranks []Rank, q message.Request) {
	var all sync.WaitGroup
	for _, r := range ranks {
		all.Go(func() {
			for {
				_, err := b.group.call(context.Background(), r, &q)
				if err == nil || errors.Is(err, ErrRankLost) || sleep(b.group.ctx, probeEvery) != nil {
					return
				}
			}
		})
	}
	all.Wait()
}

// missing returns those of the ranks that have not been heard from, and why they never will be.
func (b *barrier) missing(number uint64, ranks []Rank) ([]Rank, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	ranks = slices.DeleteFunc(ranks, func(r Rank) bool { return b.heard[r] >= number })
	if len(ranks) > 0 && b.loss != nil && b.from <= number {
		return ranks, b.loss
	}
	return ranks, nil
}

func (b *barrier) await(ctx context.Context, number uint64, ranks []Rank) error {
	ticker := time.NewTicker(probeEvery)
	defer ticker.Stop()
	for lost := map[Rank]error{}; ; {
		var err error
		if ranks, err = b.missing(number, ranks); err != nil || len(ranks) == 0 {
			return err
		}
		for _, r := range ranks {
			if lost[r] != nil {
				return lost[r]
			}
		}
		select {
		case <-b.changed:
		case <-ticker.C:
			for _, r := range ranks {
				lost[r] = b.group.peers.probe(r)
			}
		case <-ctx.Done():
			return ctx.Err()
		case <-b.group.ctx.Done():
			return b.group.closedError()
		}
	}
}

func (b *barrier) hear(from Rank, q *message.Request) {
	if q.Op == message.Break {
		_ = b.breakFrom(q.A, b.group.peers.lose(lostAsToldBy(q.B, from)))
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.heard[from] = max(b.heard[from], q.A)
	b.signal()
}

func (b *barrier) signal() {
	select {
	case b.changed <- struct{}{}:
	default:
	}
}

// breakFrom returns the first loss that this rank has learnt of.
func (b *barrier) breakFrom(number uint64, loss *LostError) *LostError {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.loss != nil {
		b.from = min(b.from, number)
		b.signal()
		return b.loss
	}
	b.loss, b.from = loss, number
	b.signal()
	neighbours := b.children()
	if b.group.Rank() != 0 {
		neighbours = append(neighbours, b.parent())
	}
	neighbours = slices.DeleteFunc(neighbours, func(r Rank) bool { return r == loss.Rank })
	if !b.group.spawn(func() {
		b.tell(neighbours, message.Request{Op: message.Break, A: number, B: uint64(loss.Rank)})
		close(b.told)
	}) {
		close(b.told)
	}
	return loss
}
