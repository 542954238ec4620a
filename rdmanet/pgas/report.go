package pgas

import (
	"context"
	"errors"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// inquiries are this rank's questions to the coordinator, one for each absent rank.
type inquiries struct {
	mu  sync.Mutex
	all map[Rank]*inquiry
}

type inquiry struct {
	done chan struct{}
	err  error
}

// blame returns the error for the program. Only that of an absent rank changes.
func (g *Group) blame(ctx context.Context, err error) error {
	rank, absent := absentRank(err)
	if !absent {
		return err
	}
	if g.checkRank(rank) != nil {
		return garbled(rank)
	}
	q := g.inquire(rank)
	select {
	case <-q.done:
		return q.err
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (g *Group) inquire(rank Rank) *inquiry {
	qs := &g.inquiries
	qs.mu.Lock()
	defer qs.mu.Unlock()
	if q := qs.all[rank]; q != nil {
		return q
	}
	q := &inquiry{done: make(chan struct{})}
	if !g.spawn(func() {
		defer close(q.done)
		switch l, declared, err := g.report(g.ctx, toAsk, suspect(rank, message.Gone)); {
		case err != nil:
			q.err = g.closedError()
		case declared:
			q.err = lostError(l)
		default:
			q.err = unreachable(rank, errors.New("it answers some ranks, and refuses others"))
			qs.mu.Lock()
			defer qs.mu.Unlock()
			delete(qs.all, rank)
		}
	}) {
		q.err = g.closedError()
		close(q.done)
	}
	if qs.all == nil {
		qs.all = map[Rank]*inquiry{}
	}
	qs.all[rank] = q
	return q
}

func suspect(rank Rank, cause message.Cause) message.Loss {
	return message.Loss{Rank: uint32(rank), Blamed: uint32(rank), Cause: cause}
}

// report has the coordinator judge a suspect, along with the ranks that turn out
// to be silent on the way to it. Its error is that of ctx or the group.
func (g *Group) report(ctx context.Context, p purpose, subject message.Loss) (l message.Loss, declared bool, err error) {
	rank, suspects := Rank(subject.Rank), []message.Loss{subject}
	if rank == g.Rank() { // a copy's source has heard so before this rank
		g.expel(rank)
	}
	for {
		var other Rank
		var found bool
		if other, found, suspects, err = g.lowestOther(ctx, suspects); err != nil {
			return l, false, err
		}
		n := message.Notice{Passed: g.losses.lastPassed(), Suspects: suspects}
		if !found || g.Rank() < other {
			if _, decided := g.coordinator.decide(ctx, g.Rank(), p, n); !decided || g.ctx.Err() != nil {
				return l, false, errors.Join(g.closedError(), ctx.Err())
			}
			l, _, declared = g.losses.find(rank)
			return l, declared, nil
		}
		if known, _, ok := g.losses.find(rank); ok {
			n.Losses = []message.Loss{known} // in case the coordinator that declared it has not told this one
		}
		switch reply, err := g.consult(ctx, other, p, n); {
		case err == nil && len(reply.Losses) == 0:
			return l, false, nil
		case err == nil:
			return reply.Losses[0], true, nil
		case errors.Is(err, errSilent):
			suspects = append(suspects, suspect(other, message.Silent))
		}
	}
}

// consult repeats a question until the coordinator has the answer, or has failed.
func (g *Group) consult(ctx context.Context, coordinator Rank, p purpose, n message.Notice) (message.Notice, error) {
	ctx, cancel := g.losses.until(ctx, coordinator)
	defer cancel()
	for pause := backOff(0); ; _ = pause.sleep(ctx, &g.settings) {
		reply, err := g.exchange(ctx, coordinator, p, n, g.settings.Timeout+g.settings.hold())
		if err == nil || errors.Is(err, errLater) {
			g.losses.merge(coordinator, p, reply)
		}
		if !errors.Is(err, errLater) {
			return reply, err
		}
	}
}

// lowestOther finds the lowest rank that answers, apart from this one and the
// suspects, to which it adds the lower ones that are silent. Even the coordinator
// looks for one, so that it judges nobody while it is itself cut off or lost. The
// longer a rank takes, the more are probed beside it.
func (g *Group) lowestOther(ctx context.Context, suspects []message.Loss) (lowest Rank, found bool, _ []message.Loss, _ error) {
	var probing tasks.Group
	defer probing.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	skip := map[Rank]bool{g.Rank(): true}
	for _, s := range suspects {
		skip[Rank(s.Rank)] = true
	}
	type candidate struct {
		rank    Rank
		outcome chan error
	}
	var queue []candidate
	widen := time.NewTicker(g.settings.beat()/beats + 1)
	defer widen.Stop()
	for next, width := Rank(0), 1; ; {
		if err := errors.Join(g.closedError(), ctx.Err()); err != nil {
			return 0, false, suspects, err
		}
		for ; len(queue) < width && int(next) < g.Size(); next++ {
			if !skip[next] && !g.losses.isAbsent(next) {
				c := candidate{next, make(chan error, 1)}
				queue = append(queue, c)
				probing.Go(func() {
					ctx, cancel := g.losses.until(ctx, c.rank)
					defer cancel()
					c.outcome <- g.probe(ctx, c.rank, g.settings.Timeout)
				})
			}
		}
		if len(queue) == 0 {
			return 0, false, suspects, nil
		}
		select {
		case <-widen.C:
			width = min(2*width, maxExchanges)
		case err := <-queue[0].outcome:
			if err == nil {
				return queue[0].rank, true, suspects, nil
			}
			if errors.Is(err, errSilent) {
				suspects = append(suspects, suspect(queue[0].rank, message.Silent))
			}
			queue = queue[1:]
		}
	}
}
