package peer

import (
	"cmp"
	"net"
	"net/netip"
	"slices"
	"sync/atomic"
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
	"github.com/go-rdma/rdma/ringbuf"
)

// Stream is what a member needs of its connection.
type Stream interface {
	// Apply calls f with the path state. It does not block or call back.
	Apply(f func(*path.Stream))
	// Attach gives the stream a lease, which it must release, and reports whether it
	// has room for one. It does not block or call back.
	Attach(*Lease) bool
	// Changed has the stream look at its path state, its leases and its member.
	Changed()
	Traffic() ledger.Ways
}

// Needs is what a member asks of its stream.
type Needs uint32

// The needs.
const (
	// Proposal: the writer should call Propose before it writes bare bytes.
	Proposal Needs = 1 << iota
	// Pause: a link is on its way, so a Write should wait a moment for it.
	Pause
	// LoneMarker: a marker may come without bytes behind it, and must be read although
	// the program does not read.
	LoneMarker
	// Socket: a call or a marker may still come, so Close must keep the socket.
	Socket
	// Withdrawal: a session can still say that a marker will not come.
	Withdrawal
	// Activity: the stream should call Busy while it is.
	Activity
	// Caller: the dialer may be on this host and about to call, so a bulk writer should
	// not run far ahead of it.
	Caller
	// Answer: a call on this host is about to be answered, which a bulk stream should wait for.
	Answer
	// Link: a link on this host follows the marker, which a bulk writer should wait for.
	Link
)

// Member is a stream as its engine knows it.
//
// It is bound to a peer from the call until it loses its link, or is refused one. Its
// path is decided when the call has its outcome: inside Dial that is a lease or a
// refusal, and otherwise the answer.
type Member struct {
	engine    *Engine
	stream    Stream
	tcp       *net.TCPConn
	ends      wire.Ends
	namespace sock.Namespace // of a dialed member, once it is callable
	settings  *settings.Settings
	dialed    bool
	needs     atomic.Uint32
	closing   atomic.Bool // from just before the socket is closed
	closed    bool
	pinned    *reason.Error // keeps it bare for good

	presentCall
	trust
	leasing
	standing
	seeking
	dialerSide
	acceptorSide
	clientSide
	serverSide
}

// presentCall is a member's call.
type presentCall struct {
	peer     *Peer // kept while it is not bound, since a withdrawal may still come
	call     wire.CallID
	calls    bool // this side has made it, and is the session's client
	busy     bool // it was made because the stream is
	givesWay bool // to the acceptor's
	bound    bool
	way      route.Path // of the session, which it outlasts
	answered bool
	ring     ringbuf.Size // that was agreed
	exact    bool         // one of the programs has chosen it
}

// trust is what the two ends have shown each other. It outlasts calls and sessions.
type trust struct {
	secret    wire.Token     // of the two ends, from the first answer; before that the dialer's nonce
	verified  bool           // a marker has shown that the peer holds the connection
	remote    netip.AddrPort // the far end's own address
	lone      bool           // a marker goes alone, and has not been seen or confirmed
	proposals proposals
	first     route.Path // on which the two have met
	addresses *addresses // that they have named since, or nil
}

// leasing is a member's link, and its way back to one.
type leasing struct {
	lease      *Lease
	lastLease  wire.LeaseID
	linking    bool // a link is being made for it
	halfClosed bool // the peer has said that it writes no more
	comeback   *comeback
	starved    bool // it has no link for want of memory, and asks again only when it is busy
	load       load
}

// standing is what the ledger has been told.
type standing struct {
	entry   *ledger.Entry
	on      transport.Kind
	why     *reason.Error // for TCP, unless a better reason comes
	decided bool
	timer   *time.Timer // bounds the time until it is decided
	doubt   *doubt
}

// dialerSide is zero in an accepted member.
type dialerSide struct {
	inDial        bool          // Dial still waits
	decision      chan struct{} // closed once the path is decided and announced
	trusted       chan struct{} // closed when a lone marker is confirmed
	observer      func(why *reason.Error)
	onClose       func() // ends the wait for a session
	afterClose    func()
	awaitsSession bool
	callable      bool // it is in the engine's table
}

// acceptorSide is zero in a dialed member.
type acceptorSide struct {
	doors     *Doors // the listener's
	afterHint uint64 // the last hint that may be for it
}

// clientSide belongs to the end that has called.
type clientSide struct {
	transport link.Transport     // that was agreed
	home      link.Address       // where the peer can be called again
	outcome   chan *reason.Error // of a call that a try or the comeback waits for
	progress  sock.Progress      // before a busy call
}

// serverSide belongs to the end that has answered.
type serverSide struct {
	admissions table[route.Path, *admission] // by rail, and the first under the zero path
	lasting    *Doors                        // where the peer can call again
}

func (e *Engine) newMember(s Stream, tcp *net.TCPConn, settings *settings.Settings) *Member {
	m := &Member{engine: e, stream: s, tcp: tcp, ends: sock.Ends(tcp), settings: settings, pinned: settings.Unusable}
	m.entry, m.remote = e.Ledger.Open(m, tcp), m.ends.Remote
	return m
}

func isLocal(e wire.Ends) bool {
	return e.Remote.Addr().IsLoopback() || e.Remote.Addr() == e.Local.Addr()
}

func (m *Member) place() place { return place{m.namespace, m.ends} }

// ownPlace leaves out the address that a dialer has dialed, which its acceptor may not know.
func (m *Member) ownPlace() place { return place{m.namespace, wire.Ends{Local: m.ends.Local}} }

// Needs is cheap. The stream is told when they change.
func (m *Member) Needs() Needs { return Needs(m.needs.Load()) }

// changed brings Needs up to date, and has the stream told.
func (m *Member) changed() {
	var n Needs
	if m.bound && m.answered && !m.proposals.over {
		n |= Proposal
	}
	if m.peer != nil && m.peer.err == nil {
		n |= Withdrawal
	}
	if m.seeks() || m.starved && m.comeback != nil {
		n |= Activity
	}
	if m.holding {
		n |= Answer
	}
	if m.bound && m.answered && m.busy && (m.lease == nil || !m.lease.Has(Ready)) && m.peer.transport.Kind() == transport.SharedMemory {
		n |= Link
	}
	if !m.dialed {
		if !m.closed && m.pinned == nil && !m.verified && m.refused < maxTries && (isLocal(m.ends) || m.settings.DoorDir != "") {
			n |= Caller
		}
		if m.bound && !m.decided {
			n |= Pause
		}
		if m.lone {
			n |= LoneMarker
		}
		if m.lone || !m.decided {
			n |= Socket
		}
	}
	m.needs.Store(uint32(n))
	m.engine.later(m.stream.Changed)
}

// Pin ends any call and refuses later ones, unless a marker may be on its way or has gone.
func (m *Member) Pin(why *reason.Error) (pinned bool) {
	m.engine.do(func() {
		if m.withdraw(); m.verified || m.lone || !m.isBare() {
			return
		}
		m.pinned, pinned = cmp.Or(m.pinned, why), true
		if m.endSeeking(); m.bound {
			m.refuse(m.pinned)
		} else {
			m.lose(m.pinned, 0, true)
		}
	})
	return pinned
}

// Traffic implements [ledger.Stream].
func (m *Member) Traffic() ledger.Ways { return m.stream.Traffic() }

// Drain implements [ledger.Stream].
func (m *Member) Drain(kind transport.Kind) {
	m.engine.do(func() {
		if !m.bound || m.peer.transport.Kind() != kind {
			return
		}
		if m.lease != nil {
			m.lease.link.fail(ledger.ErrDrained, 0, true)
		} else {
			m.refuse(ledger.ErrDrained)
		}
	})
}

func (m *Member) send(message wire.Message) {
	if m.peer != nil {
		message.Call = m.call
		m.peer.send(message)
	}
}

func (m *Member) bind(p *Peer, call wire.Message) {
	m.leave()
	m.peer, m.call, m.bound, m.answered = p, call.Call, true, false
	m.calls, m.busy, m.givesWay = !p.isServer(), call.Flags&wire.Busy != 0, call.Flags&wire.GivesWay != 0
	m.way = p.session.Path
	p.members.put(call.Call, m)
	p.use()
	m.recount()
}

// unbind ends the call. A proposal that the peer may have accepted is withdrawn.
func (m *Member) unbind() {
	if !m.bound {
		return
	}
	m.withdraw()
	m.bound, m.linking, m.lease = false, false, nil
	delete(m.engine.linked, m)
	m.dropFormer()
	m.recount()
	m.peer.release()
}

// leave has the peer forget the member.
func (m *Member) leave() {
	if m.unbind(); m.peer != nil {
		delete(m.peer.members, m.call)
		m.peer = nil
	}
}

// refuse ends the call for a reason of this side's.
func (m *Member) refuse(why *reason.Error) {
	m.withdraw()
	m.send(wire.Message{Kind: wire.Decline, Code: why.Code})
	m.lose(why, 0, true)
}

var errPeerClosed = reason.New(reason.Closed, "the peer closed the connection during set-up")

// onDecline takes the peer's refusal. One without a code says that it has closed.
func (m *Member) onDecline(code reason.Code) {
	m.loneEnded()
	switch {
	case m.lease != nil && (code == "" || m.lease.Has(Ready)): // its release or its drop follows
	case code == "":
		m.peerIsGone()
	case m.bound:
		m.lose(peersReason(code), 0, true)
	}
}

// peerIsGone leaves the path as it was, since nothing has moved.
func (m *Member) peerIsGone() {
	m.unbind()
	m.refused = maxTries
	m.tell(errPeerClosed)
	m.leaveComeback()
	if m.endDoubt(); !m.decided {
		m.report(ledger.Status{Why: errPeerClosed})
	}
	m.changed()
}

// lose records that the stream is without a link. Unless that is certain to be a move,
// it may only be that the peer has exited.
func (m *Member) lose(why *reason.Error, stalled time.Duration, certain bool) {
	if why.Code == reason.Closed && m.bound && m.lease == nil {
		m.peerIsGone()
		return
	}
	m.unbind()
	m.tell(why)
	if m.starved = m.verified && m.calls && isShortage(why.Code); m.starved {
		m.noticed.Store(false)
	}
	switch {
	case m.closing.Load():
	case m.on != transport.TCP && !certain:
		m.startDoubt(why)
	case m.on != transport.TCP || !m.decided:
		if !m.decided && why.Code == reason.PathFailed {
			why = &reason.Error{Code: reason.SetupFailed, Cause: why.Cause} // nothing has moved
		}
		m.report(ledger.Status{Why: why, Stall: stalled})
		m.seekReturn(why)
	case !m.verified:
		m.report(ledger.Status{Why: why})
	case !m.waits(): // a busy stream has been refused its first link
		m.report(ledger.Status{Why: why})
		m.seekReturn(why)
	}
	m.changed()
}

// report decides the path, or changes it.
func (m *Member) report(s ledger.Status) {
	if m.closed {
		return
	}
	m.endDoubt()
	s.Why = cmp.Or(m.pinned, s.Why)
	m.entry.Report(s)
	m.on = s.Transport
	m.engine.later(m.entry.Announce)
	if observer := m.observer; observer != nil {
		m.engine.later(func() { observer(s.Why) })
	}
	if !m.decided {
		stop(m.timer)
		m.decided, m.timer = true, nil
		if decision := m.decision; decision != nil {
			m.engine.later(func() { close(decision) })
		}
	}
}

// reportAgreed names the path that the two ends have agreed on.
func (m *Member) reportAgreed() {
	m.report(ledger.Status{Transport: m.peer.transport.Kind(), Device: m.peer.session.Device, RingSize: settings.Size(m.ring)})
}

// onAnswered is for both ends of a call. A busy stream's path changes only with its lease.
func (m *Member) onAnswered() {
	m.answers++
	m.endSeeking()
	switch {
	case m.lone && (m.dialed || !m.decided):
		m.decideSoon()
	case !m.busy || !m.decided:
		m.reportAgreed()
	}
}

// decideSoon bounds the time until the path is decided, from now.
func (m *Member) decideSoon() {
	switch {
	case m.decided:
	case m.timer != nil:
		m.timer.Reset(m.settings.SetupTimeout)
	default:
		m.timer = m.engine.in(m.settings.SetupTimeout, m.timeOut)
	}
}

// timeOut resets nothing: the call goes on, and may still lead to a link.
func (m *Member) timeOut() {
	if m.decided {
		return
	}
	if m.bound && m.answered {
		m.reportAgreed()
	} else {
		m.report(ledger.Status{Why: m.why})
	}
	if !m.dialed {
		m.lone = false
	}
	m.changed()
}

// doubt is the time in which the lifeline shows whether a link has ended because the
// peer has exited.
type doubt struct {
	why   *reason.Error
	until time.Time
	timer *time.Timer
	kept  *Peer // whose session may still bring the reason, and is the way back on shared memory
}

// maxDoubt is far more than the time between a process's links and its sockets being closed.
const maxDoubt = 250 * time.Millisecond

func (m *Member) startDoubt(why *reason.Error) {
	if m.doubt != nil {
		return
	}
	if why.Code != reason.Permission {
		why = &reason.Error{Code: reason.PathFailed, Cause: why.Cause}
	}
	d := &doubt{why: why, until: time.Now().Add(min(maxDoubt, m.settings.StallTimeout/3))}
	if m.doubt, d.kept = d, m.peer; d.kept != nil {
		d.kept.use()
	}
	m.entry.Doubt(true)
	pause := time.Millisecond
	d.timer = time.AfterFunc(pause, func() {
		in := sock.InputOf(m.tcp)
		m.engine.do(func() {
			switch left := time.Until(d.until); {
			case m.doubt != d:
			case m.isHangUp(in):
				m.peerIsGone()
			case left <= 0:
				m.lose(d.why, 0, true)
			default:
				pause *= 2
				d.timer.Reset(min(pause, left))
			}
		})
	})
}

func (m *Member) endDoubt() {
	if m.doubt != nil {
		if m.doubt.timer.Stop(); m.doubt.kept != nil {
			m.doubt.kept.release()
		}
		m.doubt = nil
		m.entry.Doubt(false)
		m.engine.later(m.entry.Announce)
	}
}

// hungUp reports whether the lifeline has ended, other than by a half-close that the
// peer has told of.
func (m *Member) hungUp() bool { return m.isHangUp(sock.InputOf(m.tcp)) }

func (m *Member) isHangUp(in sock.Input) bool { return in.Reset || in.FIN && !m.halfClosed }

var errClosedEarly = reason.New(reason.Closed, "the connection was closed during set-up")

// BeginClose comes before the stream closes its socket. The peer may answer that by dropping
// the link before Close has been called, which is no move.
func (m *Member) BeginClose() { m.closing.Store(true) }

// Close records that the stream has closed its socket.
func (m *Member) Close() {
	e := m.engine
	e.mu.Lock()
	defer e.unlock()
	switch {
	case m.decided:
	case m.dialed && !m.inDial && !m.answered:
		m.report(ledger.Status{Why: m.why}) // Dial has waited in vain, which later dials are spared
	default:
		m.observer = nil
		m.report(ledger.Status{Why: errClosedEarly})
	}
	if m.bound && m.lease == nil {
		m.withdraw()
		m.send(wire.Message{Kind: wire.Decline})
	}
	m.closed = true
	if m.onClose != nil {
		m.onClose()
	}
	if m.afterClose != nil {
		e.later(m.afterClose)
	}
	m.endSeeking()
	m.endDoubt()
	m.leave()
	m.tell(errClosedEarly)
	m.leaveComeback()
	m.lasting.release()
	if e.accepted[m.place()] == m {
		delete(e.accepted, m.place())
	}
	if m.callable {
		others := slices.DeleteFunc(e.callable[m.ownPlace()], func(other *Member) bool { return other == m })
		if e.callable[m.ownPlace()] = others; len(others) == 0 {
			delete(e.callable, m.ownPlace())
		}
	}
	if m.doors != nil {
		m.doors.shutIfDone()
	}
	m.entry.Closed()
	e.later(m.entry.Announce)
}
