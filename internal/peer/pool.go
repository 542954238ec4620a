package peer

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// pooledLink is a link as its peer knows it. The server makes links, leases them and
// lets free ones go:
//
//	offered ─ both ends have it ─► free ◄─ both have released it ─ leased
//	                                 └──────────── Lease ───────────►┘
//
// A failure or a Drop makes it dead at any point, and it is never leased again.
type pooledLink struct {
	*link.Link // nil while it is being made
	peer       *Peer
	id         wire.LinkID
	cancel     context.CancelFunc // ends its making, and is nil after that

	// On the server's side.
	wanted    *Member // that it is being made for
	joined    bool    // the client has it
	exact     bool    // a program has chosen its size
	freeSince time.Time

	out, in       ringbuf.Pos // where the next lease begins
	lease         *Lease
	dead, stopped bool
}

// failure is why a link could not be made, as on a path that is too narrow for a full
// packet. For a while new streams are given that reason, and not the same wait.
type failure struct {
	why   *reason.Error
	until time.Time
}

// findLink leases a free link to a member, or starts to make one.
func (p *Peer) findLink(m *Member) {
	for i := len(p.free) - 1; i >= 0; i-- {
		if l := p.free[i]; l.exact == m.exact && (!m.exact || l.Size() == m.ring) {
			p.free = slices.Delete(p.free, i, i+1)
			l.leaseTo(m)
			return
		}
	}
	if m.lastLease == 0 && time.Now().Before(p.failure.until) {
		m.refuse(p.failure.why)
		return
	}
	if why := p.yieldToBusy(m.busy); why != nil {
		m.refuse(why)
		return
	}
	p.lastLink++
	l := &pooledLink{peer: p, id: p.lastLink, wanted: m, exact: m.exact}
	token, await, err := p.session.OfferLink(l.spec(m.ring))
	if err != nil {
		if m.refuse(reason.Of(err)); m.busy {
			p.engine.reclaim(err)
		}
		return
	}
	m.linking = true
	p.send(wire.Message{Kind: wire.Offer, Call: m.call, Link: l.id, Ring: m.ring, Token: token, Count: uint32(p.lastingPort())})
	l.make(await)
}

func (l *pooledLink) spec(size ringbuf.Size) link.Spec {
	return link.Spec{Size: size, Failed: func(err error, stalled time.Duration) {
		go l.peer.engine.do(func() { l.fail(err, stalled, stalled > 0 || errors.Is(err, ringbuf.ErrProtocol)) })
	}}
}

// make runs one side's half of making the link.
func (l *pooledLink) make(half func(context.Context) (*link.Link, error)) {
	p := l.peer
	ctx, cancel := context.WithTimeout(p.ctx, patience*p.settings.SetupTimeout)
	l.cancel = cancel
	p.links.put(l.id, l)
	go func() {
		made, err := half(ctx)
		cancel()
		p.engine.do(func() {
			l.cancel = nil
			switch l.Link = made; {
			case err != nil:
				if l.Link = nil; l.wanted != nil && l.wanted.busy {
					p.engine.reclaim(err)
				}
				l.fail(err, 0, true)
			case l.dead:
				go l.stop()
			case p.isServer():
				l.useIfMade()
			default:
				p.send(wire.Message{Kind: wire.Joined, Link: l.id})
			}
		})
	}()
}

func (l *pooledLink) useIfMade() {
	if l.Link == nil || !l.joined {
		return
	}
	m := l.wanted
	if l.wanted = nil; l.isWantedBy(m) {
		l.leaseTo(m)
	} else {
		l.setFree()
	}
}

func (l *pooledLink) isWantedBy(m *Member) bool { return m != nil && m.peer == l.peer && m.linking }

func (l *pooledLink) setFree() {
	if p := l.peer; p.isServer() {
		l.freeSince, p.free = time.Now(), append(p.free, l)
		if len(p.free) == 1 {
			p.sweep()
		}
	}
}

// sweep drops the links that have been free for long, and waits for the next.
func (p *Peer) sweep() {
	keep := p.engine.Timing.Idle
	for len(p.free) > 0 && time.Since(p.free[0].freeSince) >= keep {
		p.free[0].fail(errIdle, 0, true)
	}
	switch {
	case len(p.free) == 0 || p.err != nil:
	case p.sweeper == nil:
		p.sweeper = p.engine.in(keep, p.sweep)
	default:
		p.sweeper.Reset(keep - time.Since(p.free[0].freeSince))
	}
}

func (p *Peer) onLinkMessage(m wire.Message) bool {
	l := p.links[m.Link]
	switch {
	case m.Kind == wire.Offer:
		if p.isServer() || l != nil {
			return false
		}
		p.onOffer(m)
	case m.Kind == wire.Drop:
		p.onDrop(l, m)
	case l == nil: // this side has dropped it, and said so
	case m.Kind == wire.Joined:
		if !p.isServer() || l.joined {
			return false
		}
		l.joined = true
		l.useIfMade()
	case m.Kind == wire.Lease:
		return !p.isServer() && l.Link != nil && l.lease == nil && m.Serial != 0 && l.onLease(m)
	case l.lease == nil || l.lease.ID != wire.LeaseID(m.Serial):
		return false
	default:
		return l.lease.onMessage(m)
	}
	return true
}

var errNotWanted = reason.New(reason.Busy, "no stream waits for the link")

// onOffer joins a link, but only with a peer that has shown that it holds a connection.
func (p *Peer) onOffer(m wire.Message) {
	l := &pooledLink{peer: p, id: m.Link}
	member := p.members[m.Call]
	if member == nil || !member.verified || member.linking || !member.bound || m.Ring > member.ring {
		p.send(wire.Message{Kind: wire.Drop, Link: l.id, Code: errNotWanted.Code})
		return
	}
	l.wanted, member.linking = member, true
	l.make(func(ctx context.Context) (*link.Link, error) {
		return p.session.JoinLink(ctx, l.spec(m.Ring), m.Token, uint16(m.Count))
	})
}

var errPeerMoved = reason.New(reason.PathFailed, "the peer moved to TCP")

func (p *Peer) onDrop(l *pooledLink, m wire.Message) {
	why := peersReason(m.Code)
	if m.Code == reason.PathFailed {
		why = errPeerMoved
	}
	switch member := p.members[m.Call]; {
	case l != nil && l.lease != nil && !l.lease.Has(Ready) && l.lease.member.lease == l.lease:
		// The client had dropped it before it heard of the lease.
		unlucky := l.lease.member
		unlucky.lease = nil
		l.kill(why, 0, true)
		p.findLink(unlucky)
	case l != nil:
		l.kill(why, 0, true)
	case member != nil && member.doubt != nil:
		member.lose(why, 0, true)
	}
}

// fail ends the link for good, and tells the peer. Unless the failure is certain to be
// one, the peer may only have exited.
func (l *pooledLink) fail(err error, stalled time.Duration, certain bool) {
	if l.dead {
		return
	}
	why := reason.Of(err)
	drop := wire.Message{Kind: wire.Drop, Link: l.id}
	if l.lease != nil {
		drop.Call = l.lease.call
		l.lease.broken.Store(errors.Is(err, ringbuf.ErrProtocol))
		if why.Code != reason.Drained && !isShortage(why.Code) && why.Code != reason.Permission {
			why = &reason.Error{Code: reason.PathFailed, Cause: why.Cause}
		}
	}
	drop.Code = why.Code
	l.peer.send(drop)
	l.kill(why, stalled, certain)
}

func (l *pooledLink) kill(why *reason.Error, stalled time.Duration, certain bool) {
	p := l.peer
	l.dead = true
	if l.cancel != nil {
		l.cancel()
	}
	delete(p.links, l.id)
	if i := slices.Index(p.free, l); i >= 0 {
		p.free = slices.Delete(p.free, i, i+1)
	}
	if l.Link != nil {
		go l.stop()
	}
	if l.lease != nil && !l.lease.released {
		l.lease.raise(Failed)
	}
	if m := l.wanted; l.isWantedBy(m) && m.lease == nil {
		if why.Code == reason.SetupFailed {
			p.failure = failure{why: why, until: time.Now().Add(p.engine.Timing.Retry)}
		}
		m.refuse(why)
	}
	if lease := l.lease; lease != nil && lease.member != nil && lease.member.lease == lease {
		if lease.Has(PeerReleased) {
			lease.member.peerIsGone()
		} else {
			lease.member.lose(why, stalled, certain)
		}
	}
}

// stop waits until the link has stopped. Its rings go once its stream has released them.
func (l *pooledLink) stop() {
	l.Stop()
	e := l.peer.engine
	e.do(func() {
		if l.stopped {
			return
		}
		if l.stopped = true; l.lease == nil || l.lease.released {
			e.later(l.Free)
		} else {
			l.lease.raise(Stopped)
		}
	})
}
