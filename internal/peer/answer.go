package peer

import (
	"cmp"
	"context"
	"math"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
)

// maxEarly bounds the calls that wait for their connections to be accepted. It is the
// kernel's default for its own queue.
const maxEarly = 4096

// earlyCall is a call, or the request for a session, that has come before its
// connection was accepted.
type earlyCall struct {
	doors  *Doors
	place  place
	timer  *time.Timer
	urgent bool

	peer    *Peer
	message wire.Message

	transport link.Transport
	request   link.Request // if there is no peer yet
	hint      *hint        // that the request has ended, if any
}

// Accepted takes in a connection from the listener's socket.
func (d *Doors) Accepted(s Stream, tcp *net.TCPConn) *Member {
	m := d.engine.newMember(s, tcp, d.settings)
	m.doors, m.namespace, m.why = d, d.binding.Namespace, NotBusy
	if d.socket == nil { // the doors may be in another namespace, whose calls must not find it
		raw, _ := tcp.SyscallConn() // fails for a nil socket only
		m.namespace = sock.NamespaceOf(raw)
	}
	if d.settings.Upgrade != settings.InBackground || d.barred != nil {
		m.why = d.whyPlain(tcp, false)
	}
	m.needs.Store(uint32(Socket))
	return m
}

// Start lets calls find an accepted connection, and answers those that have come.
func (m *Member) Start() {
	e := m.engine
	e.mu.Lock()
	calls := e.early[m.place()]
	if contested := len(calls) > 0 || e.accepted[m.place()] != nil; contested && m.isOver() {
		calls = nil
	} else {
		e.accepted.put(m.place(), m)
		delete(e.early, m.place())
	}
	for _, c := range calls {
		if c.stopWaiting(); c.hint != nil {
			c.doors.note(c.transport, c.hint) // the call itself follows in the session
		}
	}
	if len(calls) == 0 {
		m.doors.awaitHints(m)
	}
	e.unlock()
	for _, c := range calls {
		if c.request != nil {
			c.doors.admit(c.transport, c.request, m)
			continue
		}
		c.peer.answer(m, c.message)
	}
	if len(calls) > 0 {
		e.do(func() { m.doors.awaitHints(m) })
	}
}

// isOver reports whether the kernel has let go of the connection. Its addresses may then
// be a later one's, whose marker must not be expected here.
func (m *Member) isOver() bool { return sock.HealthOf(m.tcp).Closed }

// placeOf returns how this side knows a connection that a caller names.
func (d *Doors) placeOf(callers wire.Ends) place {
	return place{d.binding.Namespace, callers.Reversed()}
}

// holder returns the connection that a call names, if this process has it. A dialer that has
// dialed a virtual address is known by its own, unless several connections share that.
func (e *Engine) holder(named place, flags wire.Flags) *Member {
	m := e.accepted[named]
	if flags&wire.ByAcceptor != 0 {
		all := e.callable[place{named.namespace, wire.Ends{Local: named.ends.Local}}]
		if i := slices.IndexFunc(all, func(m *Member) bool { return m.remote == named.ends.Remote }); i >= 0 {
			m = all[i]
		} else if m = nil; len(all) == 1 {
			m = all[0]
		}
	}
	if m == nil || m.isOver() {
		return nil
	}
	return m
}

// briefEarly is how long a call waits that may well be for another process's connection:
// that of a busy stream, or any on a shared port. An Accept that waits takes far less.
const briefEarly = 10 * time.Millisecond

// keepEarly has a call wait for its connection, or returns the code to refuse it with.
func (e *Engine) keepEarly(c *earlyCall, flags wire.Flags, process wire.ProcessID) reason.Code {
	d := c.doors
	switch {
	case flags&(wire.Again|wire.ByAcceptor) != 0 || d.closed || d.listener == nil:
		return reason.NotSeen
	case d.hidden.Load() != nil:
		return reason.Wrapped
	case flags&wire.InDial == 0 && e.accepted[c.place] != nil:
		return reason.NotSeen // both ends have finished with it
	case e.waiting >= maxEarly:
		return reason.Busy
	}
	e.early.put(c.place, append(e.early[c.place], c))
	e.waiting++
	addr, _ := d.listener.Addr().(*net.TCPAddr)
	_, handedOn := e.HandedOn.Load(addr)
	c.urgent = flags&wire.Busy == 0 && (flags&wire.Urgent != 0 || process == thisProcess && !handedOn)
	shared := d.binding.Shared || handedOn
	wait := patience * d.settings.SetupTimeout
	if flags&wire.Busy != 0 {
		wait = briefEarly
	} else if shared && flags&wire.Urgent == 0 {
		wait = 2 * briefEarly
	}
	c.timer = e.in(wait, func() {
		e.dropEarlyAt(c.place, func(other *earlyCall) bool {
			if other == c && shared {
				d.siblingSeen = time.Now()
			}
			return other == c
		}, reason.NotSeen)
	})
	if c.urgent {
		d.urgent++
		if d.retake = true; !d.taking {
			d.taking = true
			go d.takeEarly()
		}
	}
	return ""
}

func (c *earlyCall) stopWaiting() {
	c.timer.Stop()
	if c.doors.engine.waiting--; c.urgent {
		c.doors.urgent--
	}
}

// takeEarly has the listener take connections until it has those of the urgent calls,
// or the kernel has no more.
func (d *Doors) takeEarly() {
	for {
		var again bool
		if d.engine.do(func() { again, d.taking, d.retake = d.retake, d.retake, false }); !again {
			return
		}
		d.listener.TakeEarly(func() (wanted bool) {
			d.engine.do(func() { wanted = d.urgent > 0 })
			return wanted
		})
	}
}

// dropEarly ends the early calls that match, and tells their clients unless code is empty.
func (e *Engine) dropEarly(match func(*earlyCall) bool, code reason.Code) {
	for at := range e.early {
		e.dropEarlyAt(at, match, code)
	}
}

func (e *Engine) dropEarlyAt(at place, match func(*earlyCall) bool, code reason.Code) {
	left := slices.DeleteFunc(e.early[at], func(c *earlyCall) bool {
		if !match(c) {
			return false
		}
		if c.stopWaiting(); c.request != nil {
			go c.request.Reject(code)
			return true
		}
		if code != "" {
			c.peer.send(wire.Message{Kind: wire.Decline, Call: c.message.Call, Code: code})
		}
		c.peer.release()
		return true
	})
	if delete(e.early, at); len(left) > 0 {
		e.early[at] = left
	}
}

// onRequest judges a client at a door. On RDMA it gets a session, and so pins memory,
// only for a connection that this process holds and that comes from its host.
func (d *Doors) onRequest(t link.Transport, r link.Request) {
	e, intro := d.engine, r.Intro()
	if intro.Kind == 0 {
		_ = d.accept(t, r, &admission{ctx: context.Background()}) // the client has been told
		return
	}
	var m *Member
	var code reason.Code
	e.do(func() {
		switch named := d.placeOf(intro.Ends); {
		case intro.Kind == wire.Hint && intro.Call == 0: // a probe
			code = reason.NotSeen
		case intro.Kind == wire.Hint:
			code = cmp.Or(d.note(t, &hint{process: intro.Process, call: intro.Call}), reason.NotSeen)
		default:
			if m = e.holder(named, intro.Flags); m == nil {
				c := &earlyCall{doors: d, place: named, transport: t, request: r}
				if intro.Flags&wire.Busy == 0 {
					c.hint = d.forgetRequest(intro.Process)
				}
				code = e.keepEarly(c, intro.Flags, intro.Process)
			} else if intro.Flags&(acceptorsFirst|wire.Again) == acceptorsFirst && m.invite(m.callerOf(t, intro.Process, intro.Ends), nil, intro.Ends) {
				m, code = nil, reason.Busy
			}
		}
	})
	if m != nil {
		d.admit(t, r, m)
	} else if code != "" {
		r.Reject(code)
	}
}

// acceptorsFirst are the flags of an acceptor's call for a stream that has had no link.
const acceptorsFirst = wire.ByAcceptor | wire.Busy

// callerOf names an acceptor's process. One at a door on shared memory is on this host,
// whatever its address.
func (m *Member) callerOf(t link.Transport, process wire.ProcessID, callers wire.Ends) caller {
	host := link.Address{Namespace: m.namespace}
	if t.Kind() == transport.RDMA {
		host.Source = callers.Local.Addr()
	}
	return caller{keyOf(t, host, m.settings), t, process}
}

var errOtherHost = reason.New(reason.Untrusted, "a host other than the client's called for the connection")

// judge returns a reason unless the request comes from the host of the connection's far end,
// or by another rail that the connection may take. For such a rail it returns its path.
func (d *Doors) judge(r link.Request, m *Member) (rail route.Path, why *reason.Error) {
	var first route.Path
	var remote netip.AddrPort
	if routed, ok := r.(link.Routed); ok {
		path := routed.Path()
		d.engine.do(func() {
			if m.expects(d, path) {
				rail, first, remote = path, m.first, m.remote
			}
		})
	}
	if rail.Local.IsValid() {
		return rail, route.CheckRail(m.tcp, remote, first, rail, m.settings)
	}
	if !r.From(r.Intro().Ends.Local.Addr(), m.settings) {
		why = errOtherHost
	}
	return rail, why
}

func (d *Doors) admit(t link.Transport, r link.Request, m *Member) {
	go func() {
		rail, why := d.judge(r, m)
		var a *admission
		if why = cmp.Or(why, d.engine.Ledger.Drained(t.Kind())); why == nil {
			d.engine.do(func() { a, why = m.newAdmission(rail) })
		}
		if why != nil {
			r.Reject(why.Code)
		} else if why = d.accept(t, r, a); why == nil {
			return
		}
		d.engine.do(func() {
			if m.blame(why); r.Intro().Flags&wire.Busy != 0 {
				d.engine.reclaim(why)
			}
			d.forgetRequest(r.Intro().Process)
		})
	}()
}

// admission is the session that was last asked for in a connection's name, on one rail. Each
// ends the one before it unless streams use that, so a connection pins one idle session for
// each rail at most.
type admission struct {
	member *Member
	first  route.Path // that the session stands in for, if it is on another rail
	ctx    context.Context
	cancel context.CancelFunc
	peer   *Peer // once it is made
}

var (
	errReplaced  = reason.New(reason.SetupFailed, "the client asked for another session")
	errManyRails = reason.New(reason.NotAllowed, "the client asked for sessions on too many pairs of addresses")
)

func (m *Member) newAdmission(rail route.Path) (*admission, *reason.Error) {
	if last := m.admissions[rail]; last != nil {
		if last.cancel(); last.peer != nil && len(last.peer.members) == 0 {
			last.peer.close(errReplaced)
		}
	} else if rail.Local.IsValid() && len(m.admissions) >= maxRails {
		return nil, errManyRails
	}
	a := &admission{member: m}
	if rail.Local.IsValid() {
		a.first = m.first
	}
	a.ctx, a.cancel = context.WithCancel(context.Background())
	m.admissions.put(rail, a)
	return a, nil
}

// accept makes a session, unless its admission ends. That has no member if the request names none.
func (d *Doors) accept(t link.Transport, r link.Request, a *admission) *reason.Error {
	e, m := d.engine, a.member
	ctx, cancel := context.WithTimeout(a.ctx, patience*d.settings.SetupTimeout)
	defer cancel()
	session, err := r.Accept(ctx)
	if err != nil {
		return reason.Of(err)
	}
	var lasting *Doors
	first := cmp.Or(a.first, session.Path)
	if m != nil {
		if lasting, err = e.lastingDoors(t, first.Local, d.settings); err != nil {
			session.Send(wire.Message{Kind: wire.Decline, Code: reason.Of(err).Code})
			session.Close()
			return reason.Of(err)
		}
	}
	e.do(func() {
		p := e.newPeer(t, session, d.settings)
		p.doors, p.lasting, p.first = d, lasting, first
		d.peers.put(p, struct{}{})
		p.use()
		p.release()
		if a.ctx.Err() != nil {
			p.close(errReplaced)
		} else if m != nil {
			if a.peer = p; first != session.Path {
				return // hints and invitations lead to the first rail
			}
			if intro := r.Intro(); intro.Flags&wire.ByAcceptor != 0 {
				p.belongsTo(m.callerOf(t, intro.Process, intro.Ends))
			} else {
				d.adoptHint(intro.Process, p)
			}
		}
	})
	return nil
}

// blame gives the reason for TCP to a connection that has not been answered for.
func (m *Member) blame(why *reason.Error) {
	if m.answers > 0 || m.bound {
		return
	}
	if m.why = why; m.decided {
		m.report(ledger.Status{Why: why})
	}
}

func (p *Peer) onHint(m wire.Message) bool {
	reply := wire.Message{Kind: wire.Noted, Call: m.Call}
	if m.Call == 0 {
		return false
	}
	if reply.Code = p.doors.note(p.transport, &hint{peer: p, process: m.Process, call: m.Call}); reply.Code != "" {
		reply.Kind = wire.Decline
	}
	if p.doors.closed || p.doors.listener == nil {
		reply.Flags = wire.DoorClosed
	}
	p.idleSince, p.heard = time.Now(), true
	p.send(reply)
	return true
}

func (p *Peer) onCall(call wire.Message) {
	e, named := p.engine, p.doors.placeOf(call.Ends)
	var m *Member
	e.do(func() {
		if p.heard = true; p.err != nil {
			return
		}
		if m = e.holder(named, call.Flags); call.Code != "" && call.Flags&wire.ByAcceptor == 0 {
			m = e.accepted[named] // the client only gives its reason
		}
		if m != nil {
			p.use()
			return
		}
		if code := e.keepEarly(&earlyCall{doors: p.doors, place: named, peer: p, message: call}, call.Flags, call.Process); code != "" {
			decline := wire.Message{Kind: wire.Decline, Call: call.Call, Code: code}
			if call.Flags&acceptorsFirst == wire.Busy && (p.doors.closed || p.doors.listener == nil) {
				decline.Flags = wire.DoorClosed
			}
			p.send(decline)
		} else {
			p.use()
		}
		p.doors.forgetCall(call)
	})
	if m != nil {
		p.answer(m, call)
	}
}

var (
	errTaken       = reason.New(reason.Untrusted, "another call has been answered for the connection")
	errSwitchedOff = reason.New(reason.Disabled, "the listener does not allow the transport")
)

// answer binds a connection to the peer that has called for it, or declines. It ends
// the call's use of the peer.
func (p *Peer) answer(m *Member, call wire.Message) {
	var why *reason.Error
	if call.Code != "" {
		why = peersReason(call.Code)
	} else if !m.settings.Transports.Has(p.transport.Kind()) {
		why = errSwitchedOff
	} else if short := p.checkLimits(m, call); short != nil {
		why = short
	} else if err := m.verifyPeer(p, call.Ends.Local); err != nil {
		why = reason.Of(err)
	} else if call.Ends.Local != m.ends.Remote && call.Flags&wire.Again == 0 {
		why = m.checkSoleUser()
	}
	e, again := p.engine, call.Flags&wire.Again != 0
	e.mu.Lock()
	defer e.unlock()
	defer p.release()
	defer p.doors.forgetCall(call)
	switch why = cmp.Or(why, m.pinned, p.err, e.Ledger.Drained(p.transport.Kind())); {
	case m.closed:
		p.send(wire.Message{Kind: wire.Decline, Call: call.Call})
		return
	case why != nil:
	case again && (!m.verified || !call.Token.Equal(m.secret.Hash(wire.ClientAgain, p.session.Identity, nil))):
		why = errStranger
	case call.Call == 0, p.members[call.Call] != nil:
		why = errTaken
	case !again:
		why = m.mayAnswer(p, call)
	}
	if why != nil {
		if why != errCrossed {
			m.blame(why)
		}
		p.send(wire.Message{Kind: wire.Decline, Call: call.Call, Code: why.Code})
		return
	}
	switch {
	case m.lease != nil && m.way != p.session.Path:
		former := m.lease
		m.unbind() // so that the switch is not reported as a move
		former.link.fail(errSwitched, 0, true)
	case m.lease != nil: // the client knows of a failure that this side does not
		m.lease.link.fail(errPeerMoved, 0, true)
	case m.doubt != nil: // the peer has not exited
		m.lose(m.doubt.why, 0, true)
	}
	if m.bound && m.calls {
		m.send(wire.Message{Kind: wire.Decline, Code: errCrossed.Code})
		m.tell(errCrossed)
	}
	if observer := m.observer; observer != nil { // the dialer's own call has not found this process
		m.observer = nil
		e.later(func() { observer(errNotSeen) })
	}
	if m.dialed && p.first == p.session.Path {
		p.belongsTo(m.callerOf(p.transport, call.Process, call.Ends))
	}
	m.remote = call.Ends.Local
	m.bind(p, call)
	m.answerCall(call)
}

var errSharedAddress = reason.New(reason.NotSeen, "behind a virtual address, the connection cannot be told from another with the same local port")

// checkSoleUser is for a call that names only this end's address, and so could mean any
// connection that has it.
func (m *Member) checkSoleUser() *reason.Error {
	raw, _ := m.tcp.SyscallConn() // fails for a nil socket only
	var n int
	var err error
	outside := m.namespace.Within(raw, func() { n, err = sock.CountFrom(m.ends.Local) })
	switch err = cmp.Or(outside, err); {
	case err != nil:
		return reason.Wrap(reason.OwnerUnknown, "listing the connections with the same local port", err)
	case n > 1:
		return errSharedAddress
	}
	return nil
}

// mayAnswer returns a reason if a first call must be declined.
func (m *Member) mayAnswer(p *Peer, call wire.Message) *reason.Error {
	busy := call.Flags&wire.Busy != 0
	switch {
	case m.verified || m.bound && m.answered || m.proposals.over || m.proposals.badProofs >= maxBadProofs:
		return errTaken
	case !busy && (m.answers > 0 || m.dialed), busy && call.Flags&wire.InDial != 0:
		return errTaken
	case call.Flags&wire.GivesWay != 0 && m.bound && m.calls: // to the call that is on its way
		return errNotSeen
	case busy && m.answers >= maxAnswers:
		if why := m.entry.Why(); why != nil && lasts(why.Code) { // why the last of them came to nothing
			return why
		}
		return errTaken
	case m.dialed && m.bound && !m.givesWay, !m.isBare():
		if p.caller != nil { // it has followed any invitation, and needs another for its next call
			m.invited = false
		}
		return errCrossed
	case m.dialed && m.invite(m.callerOf(p.transport, call.Process, call.Ends), p, call.Ends):
		return errCrossed
	}
	return nil
}

func (m *Member) answerCall(call wire.Message) {
	p := m.peer
	ring, exact := m.wish(p)
	m.answered, m.ring, m.exact = true, min(ring, call.Ring), exact || call.Flags&wire.ExactRing != 0
	answer := wire.Message{Kind: wire.Answer, Ring: m.ring, Count: uint32(p.lastingPort())}
	if m.verified {
		answer.Token = m.proof(wire.ServerAgain, nil)
		if m.send(answer); !m.proposals.over {
			m.propose()
		}
		m.shareAddresses()
		p.findLink(m)
		m.changed()
		return
	}
	answer.Token, answer.Proof = wire.NewToken(), wire.NewToken()
	m.secret = call.Token.Hash(wire.ForSecret, answer.Token[:])
	if call.Flags&wire.InDial != 0 {
		m.stream.Apply(func(s *path.Stream) { m.lone = s.Reader.Expect(0, m.markerHash(answer.Proof)) })
	}
	if m.lone {
		answer.Flags = wire.InDial
	}
	if m.busy && !m.trusts() {
		progress := sock.ProgressOf(m.tcp)
		answer.Flags, answer.Position = wire.Busy, progress.AtLeast
		answer.Serial = uint32(min(progress.AtMost-progress.AtLeast, math.MaxUint32))
	}
	m.onAnswered()
	m.changed() // first, since the client that the answer wakes may take this thread's core
	m.send(answer)
}
