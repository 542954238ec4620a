package peer

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
)

// comeback is the way back of all streams that have called one process and had links.
// One goroutine tries the path for all of them, while any waits.
//
// Shared memory has no lasting door, so there both ends of a stream that waits keep its
// session. The end that has answered has a comeback of its own, which does only that.
type comeback struct {
	engine    *Engine
	transport link.Transport
	key       doorKey
	settings  *settings.Settings

	members int                   // that keep it, and so its back-off
	waiting table[*Member, *Peer] // with the session that is kept, or nil
	cancel  context.CancelFunc    // ends the goroutine; nil if there is none

	hurried    link.Waker // a starved stream is busy
	slow       bool       // the path works, and some streams get no link
	failed     bool       // the path has failed since streams last returned
	held       bool       // and has then worked for long enough
	lastReturn time.Time
	spacing    time.Duration
}

const (
	// pingsPerHold is how often a path is tried while it has to hold.
	pingsPerHold = 8
	// callsAtOnce is how many streams return together.
	callsAtOnce = 16
	// slowRetries is how many times longer the pause grows when the path works, but
	// no link can be had.
	slowRetries = 16
)

// seekReturn has a stream that is without its link ask for another.
func (m *Member) seekReturn(why *reason.Error) {
	if !m.verified {
		return
	}
	e := m.engine
	if !m.calls {
		m.comeback = cmp.Or(m.comeback, &comeback{members: 1})
		m.startWaiting()
		return
	}
	if m.comeback == nil {
		key := keyOf(m.transport, m.home, m.settings)
		if e.comebacks[key] == nil {
			e.comebacks.put(key, &comeback{engine: e, transport: m.transport, key: key, settings: m.settings, hurried: link.NewWaker()})
		}
		m.comeback = e.comebacks[key]
		m.comeback.members++
	}
	c := m.comeback
	if why.Code == reason.PathFailed && !c.failed {
		c.failed = true
		if least := e.Timing.Spacing; time.Since(c.lastReturn) > least*6/5 {
			c.spacing = 0
		} else {
			c.spacing = min(max(2*c.spacing, least), 4*least)
		}
	}
	if c.slow && c.cancel != nil { // this stream need not share that long pause
		c.cancel()
		c.cancel = nil
	}
	c.slow = false
	if m.startWaiting(); c.cancel == nil {
		var ctx context.Context
		ctx, c.cancel = context.WithCancel(context.Background())
		go c.run(ctx)
	}
}

func (m *Member) startWaiting() {
	c := m.comeback
	if _, waits := c.waiting[m]; waits {
		return
	}
	var kept *Peer
	if m.peer != nil && m.peer.transport.Kind() == transport.SharedMemory {
		kept = m.peer
		kept.use()
	}
	c.waiting.put(m, kept)
}

func (m *Member) leaveWaiting() {
	c := m.comeback
	if c == nil {
		return
	}
	kept, waited := c.waiting[m]
	if kept != nil {
		kept.release()
	}
	if waited && m.lease != nil && c.held {
		c.failed, c.held, c.lastReturn = false, false, time.Now()
	}
	if delete(c.waiting, m); len(c.waiting) == 0 && c.cancel != nil {
		c.cancel()
		c.cancel = nil
	}
}

func (m *Member) leaveComeback() {
	if c := m.comeback; c != nil {
		m.leaveWaiting()
		if c.members--; c.members == 0 {
			delete(m.engine.comebacks, c.key)
		}
		m.comeback = nil
	}
}

// urgency returns the flag by which a call may take the link of an idle stream.
func (m *Member) urgency() wire.Flags {
	if m.starved {
		return wire.Busy
	}
	return 0
}

// tell gives the outcome of a call to the try or the comeback that waits for it.
func (m *Member) tell(why *reason.Error) {
	if m.outcome != nil {
		m.outcome <- why
		m.outcome = nil
	}
}

func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

func (c *comeback) hurry() { c.hurried.Wake() }

// await returns when the next try is due, and reports whether it is still wanted. A busy
// stream shortens the pause, to the time in which idle ones show.
func (c *comeback) await(ctx context.Context, tried time.Time, pause time.Duration) bool {
	select {
	case <-time.After(time.Until(tried.Add(pause))):
	case <-c.hurried.C:
		sleep(ctx, time.Until(tried.Add(min(pause, c.engine.Timing.Retry/8))))
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (c *comeback) run(ctx context.Context) {
	e := c.engine
	// A pause counts from the start of a try, so one that has had no answer is repeated at once.
	longest, tried := e.Timing.Retry, time.Now()
	for pause := longest / 16; c.await(ctx, tried, pause); pause = min(2*pause, longest) {
		tried = time.Now()
		if e.Ledger.Drained(c.transport.Kind()) != nil {
			pause = min(pause, e.Timing.Retry/8)
			continue
		}
		longest = e.Timing.Retry
		p := c.reach(ctx)
		if p == nil {
			continue
		}
		if c.holds(ctx, p) {
			why := c.callAll(ctx, p)
			tried = time.Now()
			if why != nil && why.Code != reason.Drained && why.Code != reason.PathFailed && p.ctx.Err() == nil {
				longest *= slowRetries
				e.do(func() { c.slow = ctx.Err() == nil })
			}
		}
		e.do(p.release)
	}
}

// candidates returns the streams that wait, want a link, and whose lifelines are alive.
func (c *comeback) candidates() (all []*Member) {
	c.engine.do(func() { all = slices.Collect(maps.Keys(c.waiting)) })
	return slices.DeleteFunc(all, func(m *Member) (skip bool) {
		c.engine.do(func() {
			if skip = m.starved && !m.noticed.Load(); skip {
				return
			}
			if m.hungUp() {
				m.leaveComeback()
			}
			skip = m.comeback == nil || m.bound
		})
		return skip
	})
}

// reach returns the peer, in use once, or nil.
func (c *comeback) reach(ctx context.Context) (p *Peer) {
	e, members := c.engine, c.candidates()
	if len(members) == 0 {
		return nil
	}
	var busy bool
	e.do(func() {
		busy = members[0].starved
		if p = members[0].peer; p == nil {
			p = e.peers[c.key]
		}
		if p != nil {
			p.use()
		}
	})
	if p != nil {
		return p
	}
	ctx, cancel := context.WithTimeout(ctx, c.settings.SetupTimeout+e.Timing.Retry)
	defer cancel()
	intro := members[0].intro()
	intro.Flags = intro.Flags&wire.ByAcceptor | wire.Again
	if busy {
		intro.Flags |= wire.Busy
	}
	session, err := c.transport.Dial(ctx, c.key.address, intro, c.settings)
	e.do(func() {
		switch {
		case err == nil:
			p = e.newClient(c.transport, session, c.key, c.settings)
		case reason.Of(err).Code == reason.NotSeen:
			members[0].leaveComeback()
		case busy:
			e.reclaim(err)
		}
	})
	return p
}

// holds reports whether a path that has failed has worked for long enough, and is not
// being returned to too soon.
func (c *comeback) holds(ctx context.Context, p *Peer) bool {
	e := c.engine
	var failed bool
	var earliest time.Time
	if e.do(func() { failed, earliest = c.failed, c.lastReturn.Add(c.spacing) }); !failed {
		return true
	}
	// The time counts from the first answer, since a session can outlast a short cut.
	if !c.ping(ctx, p) {
		return false
	}
	for until := time.Now().Add(max(e.Timing.Hold, time.Until(earliest))); time.Now().Before(until); {
		// Pings also keep the server from closing the session as idle.
		if !sleep(ctx, min(e.Timing.Hold/pingsPerHold, e.Timing.Idle)) || !c.ping(ctx, p) {
			return false
		}
	}
	e.do(func() { c.held = true })
	return true
}

// ping reports whether the peer has answered in time.
func (c *comeback) ping(ctx context.Context, p *Peer) bool {
	select {
	case <-p.pong.C:
	default:
	}
	c.engine.do(func() { p.send(wire.Message{Kind: wire.Ping}) })
	select {
	case <-p.pong.C:
		return true
	case <-time.After(c.settings.StallTimeout):
	case <-p.ctx.Done():
	case <-ctx.Done():
	}
	return false
}

// callAll calls for the streams, until some are refused for a reason that is not theirs alone.
func (c *comeback) callAll(ctx context.Context, p *Peer) (refusal *reason.Error) {
	for batch := range slices.Chunk(c.candidates(), callsAtOnce) {
		outcomes := make([]chan *reason.Error, len(batch))
		for i, m := range batch {
			outcomes[i] = make(chan *reason.Error, 1)
			// The streams of one door on shared memory may lead to several processes.
			own := p
			c.engine.do(func() {
				if kept := c.waiting[m]; kept != nil && kept.err == nil {
					own = kept
				}
			})
			err := m.checkBeforeCall(own)
			c.engine.do(func() {
				if m.comeback == nil || m.bound || ctx.Err() != nil {
					outcomes[i] <- nil
				} else {
					m.outcome = outcomes[i]
					m.callPeer(own, newCallID(), m.urgency(), err)
				}
			})
		}
		for i, m := range batch {
			select {
			case why := <-outcomes[i]:
				if why != nil && (why.Code == reason.NotSeen || why.Code == reason.Untrusted) {
					c.engine.do(m.leaveComeback)
				} else if why != nil {
					refusal = why
				}
			case <-ctx.Done():
				return nil
			}
		}
		if refusal != nil && refusal.Code != errUnread.Code {
			break
		}
	}
	return refusal
}
