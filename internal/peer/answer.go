package peer

import (
	"cmp"
	"context"
	"net"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
)

// maxEarly bounds the calls that wait for their connections to be accepted. It is the
// kernel's default for its own queue.
const maxEarly = 4096

// earlyCall is a call, or the request for a session, that has come before its
// connection was accepted.
type earlyCall struct {
	doors  *Doors
	ends   wire.Ends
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
	m.doors, m.why = d, d.whyPlain(tcp)
	m.needs.Store(uint32(Socket))
	return m
}

// Start lets calls find an accepted connection, and answers those that have come.
func (m *Member) Start() {
	e := m.engine
	e.mu.Lock()
	calls := e.early[m.ends]
	if contested := len(calls) > 0 || e.accepted[m.ends] != nil; contested && m.isOver() {
		calls = nil
	} else {
		e.accepted.put(m.ends, m)
		delete(e.early, m.ends)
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

// holder returns the accepted connection that a call names, if there is one.
func (e *Engine) holder(ends wire.Ends) *Member {
	if m := e.accepted[ends]; m != nil && !m.isOver() {
		return m
	}
	return nil
}

// keepEarly has a call wait for its connection, or returns the code to refuse it with.
func (e *Engine) keepEarly(c *earlyCall, flags wire.Flags, process wire.ProcessID) reason.Code {
	d := c.doors
	switch {
	case flags&wire.Again != 0 || d.closed || d.listener == nil:
		return reason.NotSeen
	case flags&wire.InDial == 0 && e.accepted[c.ends] != nil:
		return reason.NotSeen // both ends have finished with it
	case e.waiting >= maxEarly:
		return reason.Busy
	}
	e.early.put(c.ends, append(e.early[c.ends], c))
	e.waiting++
	c.timer = e.in(patience*d.settings.SetupTimeout, func() {
		e.dropEarlyAt(c.ends, func(other *earlyCall) bool { return other == c }, reason.NotSeen)
	})
	if c.urgent = flags&wire.Urgent != 0 || process == thisProcess; c.urgent {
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
	for ends := range e.early {
		e.dropEarlyAt(ends, match, code)
	}
}

func (e *Engine) dropEarlyAt(ends wire.Ends, match func(*earlyCall) bool, code reason.Code) {
	left := slices.DeleteFunc(e.early[ends], func(c *earlyCall) bool {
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
	if delete(e.early, ends); len(left) > 0 {
		e.early[ends] = left
	}
}

// onRequest judges a client at a door. On RDMA it gets a session, and so pins memory,
// only for a connection that this process holds and that comes from its host.
func (d *Doors) onRequest(t link.Transport, r link.Request) {
	e, intro := d.engine, r.Intro()
	if intro.Kind == 0 {
		_ = d.accept(context.Background(), t, r, nil) // the client has been told
		return
	}
	var m *Member
	var code reason.Code
	e.do(func() {
		switch ends := intro.Ends.Reversed(); {
		case intro.Kind == wire.Hint && intro.Call == 0: // a probe
			code = reason.NotSeen
		case intro.Kind == wire.Hint:
			code = cmp.Or(d.note(t, &hint{process: intro.Process, call: intro.Call}), reason.NotSeen)
		default:
			if m = e.holder(ends); m == nil {
				c := &earlyCall{doors: d, ends: ends, transport: t, request: r, hint: d.forgetRequest(intro.Process)}
				code = e.keepEarly(c, intro.Flags, intro.Process)
			}
		}
	})
	if m != nil {
		d.admit(t, r, m)
	} else if code != "" {
		r.Reject(code)
	}
}

var errOtherHost = reason.New(reason.Untrusted, "a host other than the client's called for the connection")

func (d *Doors) admit(t link.Transport, r link.Request, m *Member) {
	go func() {
		why := d.engine.Ledger.Drained(t.Kind())
		if !r.From(m.ends.Remote.Addr(), m.settings) {
			why = errOtherHost
		}
		if why != nil {
			r.Reject(why.Code)
		} else if why = d.accept(m.newAdmission(), t, r, m); why == nil {
			return
		}
		d.engine.do(func() {
			m.blame(why)
			d.forgetRequest(r.Intro().Process)
		})
	}()
}

// admission is the session that was last asked for in a connection's name. Each ends the
// one before it unless streams use that, so a connection pins one idle session at most.
type admission struct {
	cancel context.CancelFunc
	peer   *Peer // once it is made
}

var errReplaced = reason.New(reason.SetupFailed, "the client asked for another session")

func (m *Member) newAdmission() (ctx context.Context) {
	m.engine.do(func() {
		last := m.admission
		if last.cancel != nil {
			last.cancel()
		}
		if last.peer != nil && len(last.peer.members) == 0 {
			last.peer.close(errReplaced)
		}
		m.admission = admission{}
		ctx, m.admission.cancel = context.WithCancel(context.Background())
	})
	return ctx
}

// accept makes a session, unless admitted ends. m is the connection that it is for, if it says.
func (d *Doors) accept(admitted context.Context, t link.Transport, r link.Request, m *Member) *reason.Error {
	e := d.engine
	ctx, cancel := context.WithTimeout(admitted, patience*d.settings.SetupTimeout)
	defer cancel()
	session, err := r.Accept(ctx)
	if err != nil {
		return reason.Of(err)
	}
	var lasting *Doors
	if m != nil {
		if lasting, err = e.lastingDoors(t, session.Path.Local, d.settings); err != nil {
			session.Send(wire.Message{Kind: wire.Decline, Code: reason.Of(err).Code})
			session.Close()
			return reason.Of(err)
		}
	}
	e.do(func() {
		p := e.newPeer(t, session, d.settings)
		p.doors, p.lasting = d, lasting
		d.peers.put(p, struct{}{})
		p.use()
		p.release()
		if admitted.Err() != nil {
			p.close(errReplaced)
		} else if m != nil {
			m.admission.peer = p
			d.adoptHint(r.Intro().Process, p)
		}
	})
	return nil
}

// isClaimed reports whether a call for an accepted connection has been answered.
func (m *Member) isClaimed() bool { return m.secret != wire.Token{} }

// blame gives the reason for TCP to a connection that has not been answered for.
func (m *Member) blame(why *reason.Error) {
	if m.isClaimed() {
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
	e, ends := p.engine, call.Ends.Reversed()
	var m *Member
	e.do(func() {
		if p.heard = true; p.err != nil {
			return
		}
		if m = e.holder(ends); call.Code != "" {
			m = e.accepted[ends] // the client only gives its reason
		}
		if m != nil {
			p.use()
			return
		}
		if code := e.keepEarly(&earlyCall{doors: p.doors, ends: ends, peer: p, message: call}, call.Flags, call.Process); code != "" {
			p.send(wire.Message{Kind: wire.Decline, Call: call.Call, Code: code})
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
	} else if err := m.verifyPeer(p); err != nil {
		why = reason.Of(err)
	}
	e, again := p.engine, call.Flags&wire.Again != 0
	e.mu.Lock()
	defer e.unlock()
	defer p.release()
	defer p.doors.forgetCall(call)
	switch why = cmp.Or(why, p.err, e.Ledger.Drained(p.transport.Kind())); {
	case m.closed:
		p.send(wire.Message{Kind: wire.Decline, Call: call.Call})
		return
	case why != nil:
	case again && (!m.verified || !call.Token.Equal(m.secret.Hash(wire.ClientAgain, p.session.Identity, nil))):
		why = errStranger
	case !again && m.isClaimed(), call.Call == 0, p.members[call.Call] != nil:
		why = errTaken
	}
	if why != nil {
		m.blame(why)
		p.send(wire.Message{Kind: wire.Decline, Call: call.Call, Code: why.Code})
		return
	}
	if m.lease != nil { // the client knows of a failure that this side does not
		m.lease.link.fail(errPeerMoved, 0, true)
	}
	m.bind(p, call.Call)
	m.answerCall(call)
}

func (m *Member) answerCall(call wire.Message) {
	p := m.peer
	ring, exact := m.wish(p)
	m.answered, m.ring, m.exact = true, min(ring, call.Ring), exact || call.Flags&wire.ExactRing != 0
	answer := wire.Message{Kind: wire.Answer, Ring: m.ring, Count: uint32(p.lasting.port())}
	defer m.changed()
	if m.verified {
		answer.Token = m.proof(wire.ServerAgain, nil)
		if m.send(answer); !m.proposals.over {
			m.propose()
		}
		p.findLink(m)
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
	if m.send(answer); m.lone && !m.decided {
		m.decideSoon()
	} else {
		m.reportAgreed()
	}
}
