package peer

import (
	"cmp"
	"context"
	"maps"
	"net/netip"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
)

// comeback is the way back of all streams that have called one process and had links.
//
// Shared memory has no lasting door, so there both ends of a stream that waits keep its
// session. The end that has answered has a comeback of its own, which does only that.
type comeback struct {
	engine    *Engine
	transport link.Transport
	key       doorKey
	settings  *settings.Settings

	members table[*Member, struct{}] // that keep it, and so its back-off
	waiting table[*Member, *Peer]    // with the session that is kept, or nil
	rails   []*rail                  // the first is the one on which the two have met
	spreading
}

// rail is one path to the process, with a session of its own. One goroutine tries it for all
// streams, while any waits or should switch to it. A stream that waits takes the first that works.
type rail struct {
	*comeback
	key    doorKey
	cancel context.CancelFunc // ends the goroutine; nil if there is none

	busy      int  // streams
	switching int  // calls that are in progress for streams with links
	spare     bool // it takes only streams that wait

	// After a switch has found that no link can be made, as on a path that is too narrow
	// for a full packet, none is tried for a time that doubles.
	unfitFor   time.Duration
	unfitUntil time.Time

	hurried    link.Waker // a starved stream is busy, or another has lost its rail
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
	// refusedRetries is for how many pauses a stream switches no more, once a refusal
	// has cost it its link.
	refusedRetries = 2048
)

func pathTo(door link.Address) route.Path {
	return route.Path{Local: door.Source, Remote: door.Remote.Addr()}
}

func (r *rail) path() route.Path { return pathTo(r.key.address) }

func (r *rail) isFirst() bool { return !r.key.home.Remote.IsValid() }

func (c *comeback) addRail(key doorKey) {
	c.rails = append(c.rails, &rail{comeback: c, key: key, hurried: link.NewWaker()})
}

// railOf takes the path of a session. It returns nil for the comeback of an end that has answered.
func (c *comeback) railOf(way route.Path) *rail {
	if len(c.rails) == 0 {
		return nil
	}
	return c.rails[max(0, slices.IndexFunc(c.rails, func(r *rail) bool { return r.path() == way }))]
}

// joinComeback is for the end that has called.
func (m *Member) joinComeback() *comeback {
	if m.comeback != nil {
		return m.comeback
	}
	e, key := m.engine, keyOf(m.transport, m.home, m.settings)
	c := e.comebacks[key]
	if c == nil {
		c = &comeback{engine: e, transport: m.transport, key: key, settings: m.settings}
		c.addRail(key)
		e.comebacks.put(key, c)
	}
	m.comeback = c
	c.members.put(m, struct{}{})
	if p := m.peer; m.addresses != nil && m.dialed && p != nil && len(c.doors) < maxDoors {
		c.doors.put(keyOf(m.transport, p.door, m.settings), struct{}{})
	}
	return c
}

// seekReturn has a stream that is without its link ask for another.
func (m *Member) seekReturn(why *reason.Error) {
	if !m.verified {
		return
	}
	if !m.calls {
		m.comeback = cmp.Or(m.comeback, &comeback{})
		m.startWaiting()
		return
	}
	c := m.joinComeback()
	if why.Code == reason.PathFailed {
		c.railOf(m.way).fail()
		m.load.barred = nil
	}
	for _, r := range c.rails {
		if r.slow { // this stream need not share that long pause
			r.stop()
		}
		if r.slow = false; r.cancel != nil && !r.failed && len(c.rails) > 1 {
			r.hurried.Wake()
		}
	}
	m.startWaiting()
	c.tend()
}

func (r *rail) fail() {
	if r.failed {
		return
	}
	r.failed = true
	if least := r.engine.Timing.Spacing; time.Since(r.lastReturn) > least*6/5 {
		r.spacing = 0
	} else {
		r.spacing = min(max(2*r.spacing, least), 4*least)
	}
}

func (r *rail) isUnfit() bool { return time.Now().Before(r.unfitUntil) }

func (r *rail) markUnfit() {
	if retry := r.engine.Timing.Retry; !r.isUnfit() {
		r.unfitFor = min(max(2*r.unfitFor, 2*slowRetries*retry), refusedRetries*retry)
		r.unfitUntil = time.Now().Add(r.unfitFor)
	}
}

// tend has those rails tried that streams need, and no others.
func (c *comeback) tend() {
	for _, r := range c.rails {
		if len(c.waiting) == 0 && r.switching == 0 && len(r.movers()) == 0 {
			r.stop()
		} else if r.cancel == nil {
			var ctx context.Context
			ctx, r.cancel = context.WithCancel(context.Background())
			go r.run(ctx)
		}
	}
}

func (r *rail) stop() {
	if r.cancel != nil {
		r.cancel()
		r.cancel = nil
	}
}

func (m *Member) waits() (waits bool) {
	if m.comeback != nil {
		_, waits = m.comeback.waiting[m]
	}
	return waits
}

func (m *Member) startWaiting() {
	if m.waits() {
		return
	}
	var kept *Peer
	if m.peer != nil && m.peer.transport.Kind() == transport.SharedMemory {
		kept = m.peer
		kept.use()
	}
	m.comeback.waiting.put(m, kept)
}

// returned is for a stream that has got a link.
func (m *Member) returned() {
	if m.comeback == nil {
		return
	}
	if r := m.comeback.railOf(m.way); r != nil && r.held {
		r.failed, r.held, r.lastReturn = false, false, time.Now()
	}
	m.leaveWaiting()
}

func (m *Member) leaveWaiting() {
	c := m.comeback
	kept, waited := c.waiting[m]
	if kept != nil {
		kept.release()
	}
	if delete(c.waiting, m); waited && len(c.waiting) == 0 {
		c.tend()
	}
}

func (m *Member) leaveComeback() {
	c := m.comeback
	if c == nil {
		return
	}
	delete(c.members, m)
	m.leaveWaiting()
	m.comeback = nil
	if m.recount(); len(c.members) == 0 && len(c.rails) > 0 {
		delete(m.engine.comebacks, c.key)
		stop(c.looker)
		for _, r := range c.rails {
			r.stop()
		}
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

func (c *comeback) hurry() {
	for _, r := range c.rails {
		r.hurried.Wake()
	}
}

// await returns when the next try is due, and reports whether it is still wanted. A busy
// stream shortens the pause, to the time in which idle ones show.
func (r *rail) await(ctx context.Context, tried time.Time, pause time.Duration) bool {
	select {
	case <-time.After(time.Until(tried.Add(pause))):
	case <-r.hurried.C:
		sleep(ctx, time.Until(tried.Add(min(pause, r.engine.Timing.Retry/8))))
	case <-ctx.Done():
	}
	return ctx.Err() == nil
}

func (r *rail) run(ctx context.Context) {
	e := r.engine
	// A pause counts from the start of a try, so one that has had no answer is repeated at once.
	longest, tried := e.Timing.Retry, time.Now()
	for pause := longest / 16; r.await(ctx, tried, pause); pause = min(2*pause, longest) {
		tried = time.Now()
		if e.Ledger.Drained(r.transport.Kind()) != nil {
			pause = min(pause, e.Timing.Retry/8)
			continue
		}
		longest = e.Timing.Retry
		p := r.reach(ctx)
		if p == nil {
			continue
		}
		if r.holds(ctx, p) {
			why := r.callAll(ctx, p)
			tried = time.Now()
			if why != nil && why.Code != reason.Drained && why.Code != reason.PathFailed && p.ctx.Err() == nil {
				longest *= slowRetries
				e.do(func() { r.slow = ctx.Err() == nil })
			}
		}
		e.do(p.release)
	}
}

// candidates returns the streams that wait for a link, and then those that should switch to
// the rail, if their lifelines are alive.
func (r *rail) candidates() (all []*Member) {
	r.engine.do(func() { all = append(slices.Collect(maps.Keys(r.waiting)), r.movers()...) })
	return slices.DeleteFunc(all, func(m *Member) (skip bool) {
		r.engine.do(func() {
			if skip = m.starved && !m.noticed.Load(); skip {
				return
			}
			if m.hungUp() {
				m.leaveComeback()
			}
			skip = !r.wants(m)
		})
		return skip
	})
}

func (r *rail) wants(m *Member) bool { return m.waits() && !m.bound && r.admits(m) || r.relieves(m) }

// reach returns the peer, in use once, or nil.
func (r *rail) reach(ctx context.Context) (p *Peer) {
	e, members := r.engine, r.candidates()
	if len(members) == 0 {
		return nil
	}
	m := members[0]
	var busy bool
	var remote netip.AddrPort
	e.do(func() {
		busy, remote = m.starved, m.remote
		if p = m.peer; p == nil || p.home != r.key.home || r.railOf(m.way) != r {
			p = e.peers[r.key]
		}
		if p != nil {
			p.use()
		}
	})
	if p != nil {
		return p
	}
	if !r.isFirst() {
		// Not even a request goes to a named address, unless some stream may take that way.
		for route.CheckRail(m.tcp, remote, pathTo(r.key.home), r.path(), m.settings) != nil {
			e.do(func() { r.bar(m) })
			if members = members[1:]; len(members) == 0 {
				return nil
			}
			m = members[0]
			e.do(func() { busy, remote = m.starved, m.remote })
		}
	}
	ctx, cancel := context.WithTimeout(ctx, r.settings.SetupTimeout+e.Timing.Retry)
	defer cancel()
	intro := m.intro()
	intro.Flags = intro.Flags&wire.ByAcceptor | wire.Again
	if busy {
		intro.Flags |= wire.Busy
	}
	session, err := r.transport.Dial(ctx, r.key.address, intro, r.settings)
	e.do(func() {
		switch {
		case err == nil:
			p = e.newClient(r.transport, session, r.key, r.settings)
		case !r.isFirst() && isOwnRefusal(reason.Of(err).Code):
			r.bar(m)
		case reason.Of(err).Code == reason.NotSeen:
			m.leaveComeback()
		case busy:
			e.reclaim(err)
		}
	})
	return p
}

// holds reports whether a path that has failed has worked for long enough, and is not
// being returned to too soon.
func (r *rail) holds(ctx context.Context, p *Peer) bool {
	e := r.engine
	var failed, alone bool
	var earliest time.Time
	if e.do(func() { failed, alone, earliest = r.failed, len(r.rails) == 1, r.lastReturn.Add(r.spacing) }); !failed {
		return alone || r.ping(ctx, p) // a call into a cut would keep its stream from the other rails
	}
	// The time counts from the first answer, since a session can outlast a short cut.
	if !r.ping(ctx, p) {
		return false
	}
	for until := time.Now().Add(max(e.Timing.Hold, time.Until(earliest))); time.Now().Before(until); {
		// Pings also keep the server from closing the session as idle.
		if !sleep(ctx, min(e.Timing.Hold/pingsPerHold, e.Timing.Idle)) || !r.ping(ctx, p) {
			return false
		}
	}
	e.do(func() { r.held = true })
	return true
}

// ping reports whether the peer has answered in time.
func (r *rail) ping(ctx context.Context, p *Peer) bool {
	select {
	case <-p.pong.C:
	default:
	}
	r.engine.do(func() { p.send(wire.Message{Kind: wire.Ping}) })
	select {
	case <-p.pong.C:
		return true
	case <-time.After(r.settings.StallTimeout):
	case <-p.ctx.Done():
	case <-ctx.Done():
	}
	return false
}

// callAll calls for the streams, until some are refused for a reason that is not theirs alone.
func (r *rail) callAll(ctx context.Context, p *Peer) (refusal *reason.Error) {
	for batch := range slices.Chunk(r.candidates(), callsAtOnce) {
		calls := make([]recall, len(batch))
		for i, m := range batch {
			calls[i] = r.call(ctx, m, p)
		}
		for _, c := range calls {
			var why *reason.Error
			select {
			case why = <-c.outcome:
			case <-ctx.Done():
			}
			r.engine.do(func() { refusal = cmp.Or(r.conclude(c, why), refusal) })
		}
		if ctx.Err() != nil {
			return nil
		}
		if refusal != nil && refusal.Code != errUnread.Code {
			break
		}
	}
	return refusal
}

// recall is a call that a rail has made.
type recall struct {
	member  *Member
	outcome chan *reason.Error
	lease   *Lease // that the stream had, if the call is a switch
}

func (r *rail) call(ctx context.Context, m *Member, p *Peer) recall {
	c := recall{member: m, outcome: make(chan *reason.Error, 1)}
	var wanted bool
	r.engine.do(func() {
		// The streams of one door on shared memory may lead to several processes.
		if kept := r.waiting[m]; kept != nil && kept.err == nil {
			p = kept
		}
		wanted = r.wants(m)
	})
	var err error
	if wanted {
		err = m.checkBeforeCall(p)
	}
	r.engine.do(func() {
		switch {
		case !wanted || !r.wants(m) || ctx.Err() != nil:
			c.outcome <- nil
		case m.bound:
			c.lease = m.lease
			r.switching++
			m.switchTo(p, err, c.outcome)
		default:
			m.outcome = c.outcome
			m.callPeer(p, newCallID(), m.urgency(), err)
		}
	})
	return c
}

// conclude takes the outcome of a call, and returns it if it bears on other streams.
func (r *rail) conclude(c recall, why *reason.Error) *reason.Error {
	m := c.member
	if c.lease != nil {
		r.switching--
	}
	switch {
	case why == nil:
		if c.lease != nil && m.lease != nil && m.lease != c.lease {
			r.unfitFor = 0
		}
	case why.Code == reason.Closed:
	case c.lease != nil && c.lease != m.lease && why.Code == reason.SetupFailed && !m.closed:
		r.markUnfit()
		return why
	case c.lease != nil && why.Code != reason.PathFailed && why.Code != reason.Drained:
		pauses := time.Duration(slowRetries)
		if c.lease != m.lease && (isOwnRefusal(why.Code) || isShortage(why.Code)) {
			pauses = refusedRetries
		}
		m.load.settled = time.Now().Add(pauses * r.engine.Timing.Retry)
	case !r.isFirst() && isOwnRefusal(why.Code):
		r.bar(m)
	case why.Code == reason.NotSeen || why.Code == reason.Untrusted:
		m.leaveComeback()
	default:
		return why
	}
	return nil
}
