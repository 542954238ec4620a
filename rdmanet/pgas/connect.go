package pgas

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

// maxFailedDials is how often in a row a dial may fail while its rank answers probes.
const maxFailedDials = 8

// connect tries for as long as the rank has no room.
func (p *peer) connect() (*rma.Endpoint, error) {
	g := p.peers.group
	ctx, cancel := g.losses.until(g.ctx, p.rank)
	defer cancel()
	var pause backOff
	for failures := 0; ; _ = pause.sleep(ctx, &g.settings) {
		e, err := p.connectOnce(ctx)
		switch {
		case err == nil:
			return e, nil
		case ctx.Err() != nil:
			return nil, g.absence(p.rank)
		case isOwnFault(err):
			return nil, fmt.Errorf("pgas: connecting to rank %d: %w; lower Config.MaxConnections, or raise the limit", p.rank, err)
		case errors.Is(err, errLater):
			failures = 0
			continue
		}
		examine := g.examine
		if errors.Is(err, errSilent) {
			examine = g.doubt
		}
		if absent := examine(ctx, p.rank); absent != nil {
			return nil, absent
		}
		if failures++; failures == maxFailedDials {
			return nil, unreachable(p.rank, err)
		}
	}
}

func (p *peer) connectOnce(ctx context.Context) (e *rma.Endpoint, err error) {
	g := p.peers.group
	select {
	case <-g.roster.complete:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	ctx, cancel := withPatience(ctx, g.settings.Timeout+g.settings.hold())
	defer cancel()
	defer func() {
		if err != nil && ranOut(ctx) {
			err = errSilent
		}
	}()
	c, _, err := g.dial(ctx, g.roster.address(p.rank), greeting{Purpose: toUse, Group: g.id, To: p.rank})
	if err != nil {
		return nil, err
	}
	p.shared = rdmanet.Inspect(c).Transport == rdmanet.SharedMemory
	served := make(chan struct{})
	serving := sync.OnceFunc(func() { close(served) })
	if e, err = rma.NewEndpoint(ctx, c, &rma.Config{Handlers: map[rma.HandlerID]rma.Handler{
		handlePing: answerPing,
		handlePong: func(*rma.Endpoint, []byte) { p.silence.Store(0); serving() },
		handleRetire: func(*rma.Endpoint, []byte) {
			p.peers.mu.Lock()
			defer p.peers.mu.Unlock()
			p.retire()
		},
	}}); err != nil {
		return nil, err
	}
	// Until its first word the listener may give up, and a request's outcome would be unknown.
	select {
	case <-served:
		return e, nil
	case <-e.Done():
		err = e.Err()
	case <-ctx.Done():
		err = ctx.Err()
	}
	_ = e.Close()
	return nil, err
}

// examine returns nil if a rank runs. A connection's end does not tell: the rank
// also ends it when it counts this one as lost. ctx must end when the rank is lost.
func (g *Group) examine(ctx context.Context, rank Rank) error {
	switch err := g.probe(ctx, rank, g.settings.Timeout); {
	case err == nil:
		return nil
	case errors.Is(err, errSilent):
		return g.doubt(ctx, rank)
	default:
		return g.absence(rank)
	}
}

// failure returns what an error of the connection means, and leaves it to the next
// user to make another.
func (p *peer) failure(ctx context.Context, cause error) error {
	g := p.peers.group
	p.diagnosing.Do(func() {
		p.close()
		if !g.spawn(func() {
			defer close(p.diagnosed)
			ctx, cancel := g.losses.until(g.ctx, p.rank)
			defer cancel()
			if p.diagnosis = g.examine(ctx, p.rank); p.diagnosis == nil {
				p.diagnosis = unreachable(p.rank, cause)
			}
		}) {
			p.diagnosis = g.closedError()
			close(p.diagnosed)
		}
	})
	select {
	case <-p.diagnosed:
		return p.diagnosis
	case <-ctx.Done():
		return ctx.Err()
	}
}

// giveUp ends the connection, for a reason that is known.
func (p *peer) giveUp(why error) {
	p.diagnosing.Do(func() {
		p.close()
		p.diagnosis = why
		close(p.diagnosed)
	})
}

func (p *peer) close() {
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	p.abandon()
}
