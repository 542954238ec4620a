package pgas

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

func answerPing(e *rma.Endpoint, _ []byte) { _ = e.SendActive(handlePong, nil, nil) }

// watch pings the ranks that this one depends on, and reports those that do not answer.
func (g *Group) watch() {
	for sleep(g.ctx, g.settings.beat()) == nil {
		for _, p := range g.peers.inUse() {
			g.ping(p.rank, p.endpoint, &p.silence, p.giveUp)
		}
		for _, s := range g.sessions.retiring() {
			g.ping(s.from, s.endpoint, &s.silence, func(error) { s.stop() })
		}
	}
}

// ping counts one beat of silence. An answer sets the count to zero.
func (g *Group) ping(rank Rank, e *rma.Endpoint, silence *atomic.Int32, giveUp func(why error)) {
	switch silence.Add(1) {
	case 1:
		_ = e.SendActive(handlePing, nil, nil)
	case beats + 1:
		g.spawn(func() {
			ctx, cancel := g.losses.until(g.ctx, rank)
			defer cancel()
			if err := g.doubt(ctx, rank); err != nil {
				giveUp(err)
			}
			silence.Store(0)
		})
	}
}

// doubt has the coordinator judge a rank that has been silent for the timeout. It
// returns nil if the rank answers after all. ctx must end when the rank is lost.
func (g *Group) doubt(ctx context.Context, rank Rank) error {
	for range 2 {
		_, declared, err := g.report(ctx, toReport, suspect(rank, message.Silent))
		if err == nil && !declared {
			if err = g.probe(ctx, rank, g.settings.Timeout); errors.Is(err, errSilent) {
				continue
			}
		}
		if err == nil && !declared {
			return nil
		}
		return g.absence(rank)
	}
	return unreachable(rank, errors.New("it answers other ranks, but not this one"))
}

// absence is the error for a rank that is gone or lost, unless this one has ended itself.
func (g *Group) absence(rank Rank) error {
	if err := g.closedError(); err != nil {
		return err
	}
	return absentError{rank}
}

func (ps *peers) inUse() (all []*peer) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	for p := range ps.all {
		if p.endpoint != nil && (p.users > 0 || p.usedAt != p.seenAt) {
			p.seenAt, all = p.usedAt, append(all, p)
		}
	}
	return all
}
