package pgas

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// coordinator declares ranks lost, and tells all others. Every rank can do so, and
// suspects are reported to the lowest that answers. One that takes over from
// another tells its whole list again.
type coordinator struct {
	group *Group

	mu         sync.Mutex
	informed   map[Rank]uint32 // whom each rank's program has been given to blame
	announcing bool
	settled    int           // the length of the part of the list that is settled
	advanced   chan struct{} // closed and replaced when settled grows
}

func (c *coordinator) init(g *Group) {
	c.group, c.informed, c.advanced = g, map[Rank]uint32{}, make(chan struct{})
}

// decide judges the suspects. Its reply has the first of them if that is lost. It
// reports whether the reply is final, which it is unless ctx ends first.
func (c *coordinator) decide(ctx context.Context, asker Rank, p purpose, n message.Notice) (reply message.Notice, decided bool) {
	g := c.group
	select {
	case <-g.roster.complete:
	case <-ctx.Done():
		return reply, false
	}
	if len(n.Suspects) == 0 {
		return reply, true
	}
	// The checks do not end with ctx, or on a slow host they might never come to a result.
	var checks tasks.Group
	for _, s := range n.Suspects {
		checks.Go(func() { c.check(asker, s) })
	}
	checks.Wait()
	l, length, lost := g.losses.find(Rank(n.Suspects[0].Rank))
	if !lost {
		return reply, true
	}
	c.announce()
	decided = p == toReport || c.awaitSettled(ctx, length)
	if decided && p == toAsk {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.informed[asker] = l.Blamed
	}
	return message.Notice{Passed: g.losses.lastPassed(), Losses: []message.Loss{l}}, decided
}

// check declares a suspect lost unless it answers within a beat.
func (c *coordinator) check(asker Rank, s message.Loss) {
	g, rank := c.group, Rank(s.Rank)
	if rank == g.Rank() {
		return
	}
	ctx, cancel := g.losses.until(g.ctx, rank)
	defer cancel()
	err := g.probe(ctx, rank, g.settings.beat())
	switch {
	case g.losses.has(asker):
	case errors.Is(err, errGone), errors.Is(err, errSilent) && s.Cause == message.Gone:
		c.declare(rank, message.Gone)
	case errors.Is(err, errHostSilent):
		c.declare(rank, message.HostSilent)
	case errors.Is(err, errSilent):
		c.declare(rank, message.Silent)
	}
}

// declare lists a rank. One that is gone is to blame unless its program has had a
// LostError, and may have exited because of that. Only the first coordinator knows
// which programs have, so later ones assume it of all.
func (c *coordinator) declare(rank Rank, cause message.Cause) {
	l := suspect(rank, cause)
	c.mu.Lock()
	blamed, informed := c.informed[rank]
	c.mu.Unlock()
	switch first, inherited := c.group.losses.firstInherited(); {
	case cause != message.Gone:
	case informed:
		l.Blamed = blamed
	case inherited:
		l.Blamed = first.Blamed
	}
	c.group.losses.add(l)
	c.announce()
}

func (c *coordinator) awaitSettled(ctx context.Context, length int) bool {
	for {
		c.mu.Lock()
		settled, advanced := c.settled, c.advanced
		c.mu.Unlock()
		if settled >= length {
			return true
		}
		select {
		case <-advanced:
		case <-ctx.Done():
			return false
		}
	}
}

// announce sees to it that the whole list is settled.
func (c *coordinator) announce() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.announcing {
		c.announcing = c.group.spawn(c.settle)
	}
}

func (c *coordinator) settle() {
	g := c.group
	for {
		c.mu.Lock()
		from := c.settled
		news := g.losses.since(from)
		c.announcing = len(news) > 0 && g.ctx.Err() == nil
		more := c.announcing
		c.mu.Unlock()
		if !more {
			return
		}
		if c.round(from, news) && g.ctx.Err() == nil {
			c.mu.Lock()
			close(c.advanced)
			c.settled, c.advanced = from+len(news), make(chan struct{})
			c.mu.Unlock()
		}
	}
}

// round tells every rank the list from an entry on. It reports whether all have
// shut the news out. If it lists further ranks instead, those need a round too.
func (c *coordinator) round(from int, news []message.Loss) (complete bool) {
	g := c.group
	var (
		telling             tasks.Group
		answered, unsettled atomic.Bool
	)
	turns := make(chan struct{}, maxExchanges)
	start := func(f func()) {
		turns <- struct{}{}
		telling.Go(func() { f(); <-turns })
	}
	for _, l := range news {
		if l.Cause != message.Gone && !g.losses.isCutOff() {
			start(func() {
				_, _ = g.exchange(g.ctx, Rank(l.Rank), toPost, message.Notice{Losses: []message.Loss{l}}, g.settings.beat())
			})
		}
	}
	for rank := range Rank(g.Size()) {
		if _, length, lost := g.losses.find(rank); rank == g.Rank() || lost && length <= from+len(news) {
			continue
		}
		start(func() {
			switch err := c.tell(rank, from); {
			case err == nil:
				answered.Store(true)
			case errors.Is(err, errGone):
			case errors.Is(err, errSilent):
				c.check(g.Rank(), suspect(rank, message.Silent))
				fallthrough
			default:
				unsettled.Store(true)
			}
		})
	}
	telling.Wait()
	g.sessions.awaitShutOut(g.ctx)
	if !answered.Load() {
		// The others may have left because this rank was stopped. Then they have posted that.
		g.sessions.catchUp()
	}
	return !unsettled.Load()
}

// tell repeats the notice, with what has been listed since, until the rank has shut
// all out. That may wait for a copy to a rank whose loss it has yet to hear of.
func (c *coordinator) tell(rank Rank, from int) error {
	g := c.group
	ctx, cancel := g.losses.until(g.ctx, rank)
	defer cancel()
	for pause := backOff(0); ; _ = pause.sleep(ctx, &g.settings) {
		n := message.Notice{Passed: g.losses.lastPassed(), Losses: g.losses.since(from)}
		if _, err := g.exchange(ctx, rank, toTell, n, g.settings.Timeout+g.settings.hold()); !errors.Is(err, errLater) {
			return err
		}
	}
}
