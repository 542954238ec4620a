package peer

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/netip"
	"strings"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// doorKey is a door, and the settings that an RDMA session through it is made with.
type doorKey struct {
	kind          transport.Kind
	address       link.Address
	devices       string
	stall, ack    time.Duration
	typeOfService uint8
	home          link.Address // the lasting door that it stands in for, if it is on another rail
}

func keyOf(t link.Transport, a link.Address, s *settings.Settings) doorKey {
	if t.Kind() == transport.SharedMemory {
		return doorKey{kind: t.Kind(), address: a}
	}
	return doorKey{t.Kind(), a, strings.Join(s.Devices, ","), s.StallTimeout, s.AckTimeout, s.TypeOfService, link.Address{}}
}

// contact is one dial's try to make the first session through a door. Other dials wait
// for it, and share a failure that is the door's.
type contact struct {
	done  chan struct{}
	err   error
	noted atomic.Bool // the door has answered, and the session waits for its connection
}

// Hint is a dial that a door has been told of. It ends with Call or Cancel.
type Hint struct {
	engine    *Engine
	transport link.Transport
	key       doorKey
	settings  *settings.Settings
	call      wire.CallID

	replied chan struct{}
	reply   wire.Kind // Noted, Decline, or zero
	refusal wire.Message

	// At most one of these is set.
	peer    *Peer    // which the hint uses
	contact *contact // which it leads

	unlisted *link.Address // the door, if later calls cannot find the session by it
}

// Hint tells a door that a dial is coming. If ctx ends while the server of a known
// session has yet to note that, the hint holds all the same.
func (e *Engine) Hint(ctx context.Context, t link.Transport, door link.Address, s *settings.Settings) (*Hint, error) {
	h := &Hint{engine: e, transport: t, key: keyOf(t, door, s), settings: s}
	// A known session may lead to a process that has exited, or given the door up.
	for retries := 2; ; retries-- {
		h.call = newCallID()
		fresh, err := h.reach(ctx)
		if err != nil || h.peer == nil {
			return h, err
		}
		stale, err := h.tell(ctx)
		if err == nil {
			return h, nil
		}
		if h.Cancel(); !stale || fresh || retries == 0 {
			return nil, err
		}
	}
}

// Probe asks an RDMA door whether it answers, and promises no dial.
func Probe(ctx context.Context, t link.Transport, door link.Address, s *settings.Settings) error {
	session, err := t.Dial(ctx, door, wire.Intro{Kind: wire.Hint}, s)
	if err == nil {
		session.Close()
	} else if reason.Of(err).Code != reason.NotSeen {
		return err
	}
	return nil
}

var errCrowded = reason.New(reason.Busy, "other dials to the same server took up all of the time for set-up")

// reach finds the door's peer or makes it, unless the door takes only a hint for now.
func (h *Hint) reach(ctx context.Context) (fresh bool, err error) {
	if other, err := h.findPeer(ctx); other != nil && other.noted.Load() {
		h.reply = wire.Noted // the server is slow to accept, so the call waits on
		return false, nil
	} else if other != nil && h.transport.Kind() == transport.SharedMemory && h.settings.Transports.Has(transport.TCP) {
		return false, nil // the other dial only waits for a core, so the call goes without a hint
	} else if h.contact == nil {
		return false, err
	}
	session, err := h.transport.Dial(ctx, h.key.address, wire.Intro{Kind: wire.Hint, Process: thisProcess, Call: h.call}, h.settings)
	if err != nil && reason.Of(err).Code == reason.NotSeen {
		h.reply = wire.Noted
		h.contact.noted.Store(true)
		return true, nil
	}
	h.endContact(session, err, err)
	return true, err
}

// findPeer gives the hint the door's peer, or else the lead in making it. If ctx ends
// first, it returns the contact that it was waiting for.
func (h *Hint) findPeer(ctx context.Context) (*contact, error) {
	for e := h.engine; h.peer == nil && h.contact == nil; {
		var other *contact
		e.do(func() {
			if h.peer = e.peers[h.key]; h.peer != nil {
				h.peer.use()
			} else if other = e.contacts[h.key]; other == nil {
				h.contact = &contact{done: make(chan struct{})}
				e.contacts.put(h.key, h.contact)
			}
		})
		if other == nil {
			break
		}
		select {
		case <-other.done:
		case <-ctx.Done():
			return other, errCrowded
		}
		if other.err != nil {
			return nil, other.err
		}
	}
	return nil, nil
}

// endContact takes the outcome of the first contact. Others share doorErr.
func (h *Hint) endContact(session *link.Session, err, doorErr error) {
	e := h.engine
	e.do(func() {
		if err == nil {
			h.peer = e.newClient(h.transport, session, h.key, h.settings)
			if h.unlisted != nil {
				h.peer.door = *h.unlisted
				h.peer.unlist()
			}
		}
		if !errors.Is(doorErr, context.Canceled) {
			h.contact.err = doorErr
		}
		delete(e.contacts, h.key)
		close(h.contact.done)
		h.contact = nil
	})
}

// newClient returns a peer that is in use once.
func (e *Engine) newClient(t link.Transport, session *link.Session, key doorKey, s *settings.Settings) *Peer {
	p := e.newPeer(t, session, s)
	if p.door, p.home = key.address, key.home; p.onOtherRail() {
		p.first = pathTo(p.home)
	}
	p.list(key)
	p.use()
	return p
}

// tell sends the hint. stale says that another session may do better.
func (h *Hint) tell(ctx context.Context) (stale bool, err error) {
	p := h.peer
	h.replied, h.reply = make(chan struct{}), 0
	h.engine.do(func() {
		p.hints.put(h.call, h)
		p.send(wire.Message{Kind: wire.Hint, Call: h.call, Process: thisProcess})
	})
	select {
	case <-h.replied:
	case <-p.ctx.Done():
	case <-ctx.Done():
	}
	h.engine.do(func() {
		if h.reply == wire.Decline {
			stale, err = h.refusal.Flags&wire.DoorClosed != 0, peersReason(h.refusal.Code)
		} else if p.err != nil {
			stale, err = true, p.err
		}
	})
	return stale, err
}

// onReply takes the server's answer to a hint, which may come after the call was made.
func (p *Peer) onReply(reply wire.Message) {
	if h := p.hints[reply.Call]; h != nil {
		h.reply, h.refusal = reply.Kind, reply
		close(h.replied)
		delete(p.hints, reply.Call)
	}
	if m := p.members[reply.Call]; m != nil && !p.isServer() {
		m.why = errNotSeen
	}
}

// Cancel ends a hint whose dial has made no connection.
func (h *Hint) Cancel() {
	if h.contact != nil {
		h.endContact(nil, context.Canceled, nil)
	} else if p := h.peer; p != nil {
		h.peer = nil
		h.engine.do(func() {
			delete(p.hints, h.call)
			p.send(wire.Message{Kind: wire.Decline, Call: h.call})
			p.release()
		})
	}
}

var errSilentDoor = reason.New(reason.NoAnswer, "the server's door did not answer in time")

// Dialed takes in a connection that has been made. Call or StayOnTCP follows. observer
// hears of its path, by the reason for TCP or nil.
func (e *Engine) Dialed(s Stream, tcp *net.TCPConn, settings *settings.Settings, observer func(*reason.Error)) *Member {
	m := e.newMember(s, tcp, settings)
	m.dialed, m.inDial, m.observer, m.why, m.decision = true, true, observer, errSilentDoor, make(chan struct{})
	return m
}

// AfterClose has f called when the connection has closed. It is for a dial that still holds it.
func (m *Member) AfterClose(f func()) { m.engine.do(func() { m.afterClose = f }) }

// StayOnTCP gives the reason why a dialed connection makes no call.
func (m *Member) StayOnTCP(why *reason.Error) {
	m.engine.do(func() {
		if m.awaitsSession = false; m.answers == 0 && !m.bound { // or the stream has been busy meanwhile
			m.lose(why, 0, true)
		}
	})
}

var errNotSeen = reason.New(reason.NotSeen, "the server did not answer for the connection: another process may have accepted it, or none yet")

// Call names the connection to the door. If the session is still to be made, that goes on
// in the background. An RDMA server allows it once it has accepted the connection.
func (h *Hint) Call(m *Member) {
	if h.peer != nil {
		h.callInSession(m)
		return
	}
	go func() {
		if err := h.awaitSession(m); err != nil {
			m.StayOnTCP(reason.Of(err))
		} else {
			h.callInSession(m)
		}
	}()
}

func (h *Hint) callInSession(m *Member) {
	p := h.peer
	err := m.checkBeforeCall(p)
	h.engine.do(func() {
		defer p.release()
		if delete(p.hints, h.call); h.reply == wire.Noted {
			m.why = errNotSeen
		}
		if m.awaitsSession = false; m.closed || m.answers > 0 || m.bound {
			p.send(wire.Message{Kind: wire.Decline, Call: h.call})
		} else {
			m.callPeer(p, h.call, 0, err)
		}
	})
}

// awaitSession makes the door's first session, or waits for the dial that does.
func (h *Hint) awaitSession(m *Member) error {
	ctx, cancel := context.WithTimeout(context.Background(), patience*m.settings.SetupTimeout)
	defer cancel()
	h.engine.do(func() {
		m.why, m.awaitsSession = errNotSeen, true
		m.decideSoon()
		if m.onClose = cancel; m.closed {
			cancel()
		}
	})
	_, err := h.findPeer(ctx)
	if h.contact != nil {
		h.contact.noted.Store(true)
		intro := m.intro()
		h.engine.do(func() {
			if m.inDial {
				intro.Flags |= wire.InDial
			}
		})
		var session *link.Session
		session, err = h.transport.Dial(ctx, h.key.address, intro, h.settings)
		h.endContact(session, err, nil)
	}
	if err != nil && (errors.Is(ctx.Err(), context.Canceled) || ctx.Err() != nil && reason.Of(err).Code != reason.SetupFailed) {
		return errNotSeen
	}
	return err
}

func (m *Member) intro() wire.Intro {
	i := wire.Intro{Kind: wire.Call, Process: thisProcess, Ends: m.ends}
	if !m.dialed {
		i.Flags = wire.ByAcceptor
	} else if !m.settings.Transports.Has(transport.TCP) {
		i.Flags = wire.Urgent
	}
	return i
}

// checkBeforeCall leaves a check of the owner to the answer, since a socket has none
// until it has been accepted.
func (m *Member) checkBeforeCall(p *Peer) error {
	if p.session.OwnerChecked {
		return nil
	}
	return p.session.VerifyPeer(m.claim(p, m.ends.Remote))
}

func (m *Member) claim(p *Peer, remote netip.AddrPort) link.Claim {
	return link.Claim{Socket: m.tcp, Settings: m.settings, ByAcceptor: m.dialed == p.isServer(), Remote: remote, First: p.first}
}

// verifyPeer does not blame a peer whose socket has no owner because it has been closed.
func (m *Member) verifyPeer(p *Peer, remote netip.AddrPort) error {
	err := p.session.VerifyPeer(m.claim(p, remote))
	if errors.Is(err, sock.ErrNoOwner) {
		if in := sock.InputOf(m.tcp); in.FIN || in.Reset {
			return errPeerClosed
		}
	}
	return err
}

// wish returns the size of ring that this side would like.
func (m *Member) wish(p *Peer) (size ringbuf.Size, exact bool) {
	return cmp.Or(ringbuf.Size(m.settings.RingSize), p.transport.RingSize()), m.settings.RingSize != 0
}

// whyNoCall returns this side's reason against a call. refusal is that of checkBeforeCall.
func (m *Member) whyNoCall(p *Peer, flags wire.Flags, refusal error) *reason.Error {
	if refusal != nil {
		return reason.Of(refusal)
	}
	return cmp.Or(m.pinned, p.err, m.engine.Ledger.Drained(p.transport.Kind()), p.yieldToBusy(flags&wire.Busy != 0))
}

func (m *Member) callPeer(p *Peer, call wire.CallID, flags wire.Flags, refusal error) {
	message := wire.Message{Kind: wire.Call, Call: call, Ends: m.ends, Process: thisProcess, Flags: m.intro().Flags | flags}
	ring, exact := m.wish(p)
	if message.Ring = ring; exact {
		message.Flags |= wire.ExactRing
	}
	if m.dialed && !m.verified && (flags&wire.Busy == 0 || m.callsInVain(p)) {
		message.Flags |= wire.GivesWay
	}
	if why := m.whyNoCall(p, flags, refusal); why != nil {
		message.Code = why.Code
		p.send(message)
		m.lose(why, 0, true)
		return
	}
	m.bind(p, message)
	m.ring, m.exact = ring, exact
	if m.verified {
		message.Flags, message.Token = message.Flags|wire.Again, m.proof(wire.ClientAgain, nil)
	} else {
		m.secret = wire.NewToken()
		if message.Token = m.secret; m.inDial && !m.busy {
			message.Flags |= wire.InDial
		}
	}
	m.decideSoon()
	p.send(message)
}

// callsInVain reports whether the dialer's last call on this host found a process that is stopped,
// or does not have the connection. Such calls take up most of its time, so they give way.
func (m *Member) callsInVain(p *Peer) bool {
	why := m.entry.Why()
	return p.transport.Kind() == transport.SharedMemory && why != nil && (why == errSilentDoor || why.Code == reason.NotSeen)
}

var errTwin = reason.New(reason.NotSeen, "the door leads to another connection with the same addresses")

func (p *Peer) onAnswer(answer wire.Message) {
	e := p.engine
	e.mu.Lock()
	m := p.members[answer.Call]
	e.unlock()
	var err error
	var after sock.Progress
	if m != nil && p.session.OwnerChecked {
		err = m.verifyPeer(p, m.ends.Remote)
	}
	if answer.Flags&wire.Busy != 0 && m != nil {
		after = sock.ProgressOf(m.tcp)
	}
	e.mu.Lock()
	defer e.unlock()
	lone := answer.Flags&wire.InDial != 0
	calling := m != nil && m.peer == p && m.call == answer.Call && m.bound && !m.answered
	if calling && err == nil && m.verified && !answer.Token.Equal(m.proof(wire.ServerAgain, nil)) {
		err = errStranger
	}
	// Two networks can have the same addresses, and a protocol the same first bytes.
	theirs := sock.Progress{AtLeast: answer.Position, AtMost: answer.Position + uint64(answer.Serial)}
	if calling && err == nil && m.busy && !m.trusts() && !theirs.Between(m.progress, after) {
		err = errTwin
	}
	if calling && err == nil {
		lone = !m.takeAnswer(answer) && lone
	}
	if lone {
		p.send(wire.Message{Kind: wire.Withdraw, Call: answer.Call})
	}
	switch {
	case !calling:
		p.send(wire.Message{Kind: wire.Decline, Call: answer.Call, Code: errCrossed.Code})
	case err != nil:
		m.refuse(reason.Of(err))
	default:
		m.changed()
	}
}

// takeAnswer reports whether the stream sends its marker alone.
func (m *Member) takeAnswer(answer wire.Message) bool {
	p := m.peer
	m.answered, m.ring = true, min(m.ring, answer.Ring)
	if m.verified {
		m.dropFormer()
		if m.shareAddresses(); !m.proposals.over {
			m.propose()
		}
		return false
	}
	m.secret = m.secret.Hash(wire.ForSecret, answer.Token[:])
	m.home = p.lastingDoor(uint16(answer.Count))
	m.transport = p.transport
	if !p.onOtherRail() && (m.dialed || answer.Count != 0) {
		p.list(keyOf(p.transport, m.home, m.settings))
	}
	if m.inDial && !m.busy && answer.Flags&wire.InDial != 0 {
		m.stream.Apply(func(s *path.Stream) {
			var serial path.Proposal
			if serial, m.lone = s.Writer.Propose(); m.lone {
				s.Writer.Accept(serial, m.newMarker(answer.Proof))
				s.Writer.MarkAlone()
			}
		})
	}
	if m.lone && !p.session.OwnerChecked {
		m.trusted = make(chan struct{})
	}
	if m.onAnswered(); m.busy {
		m.tell(nil)
	}
	return m.lone
}

// lastingDoor returns where the server can be called again. A session on shared memory
// ends only with one of its processes, so there it is the door that it came through.
func (p *Peer) lastingDoor(port uint16) link.Address {
	if p.onOtherRail() {
		return p.home
	}
	if port == 0 {
		return p.door
	}
	return link.Address{Remote: netip.AddrPortFrom(p.session.Path.Remote, port), Source: p.session.Path.Local}
}

// onOtherRail is for a client.
func (p *Peer) onOtherRail() bool { return p.home.Remote.IsValid() }

// Decided returns a channel that is closed once a dialed connection's path is known.
func (m *Member) Decided() <-chan struct{} { return m.decision }

// EndDial records that Dial waits no longer. If a marker has gone to a peer that may not
// be the connection's, it returns a channel that is closed once the peer has confirmed
// it. Until then the connection must not be used.
func (m *Member) EndDial() (confirmed <-chan struct{}) {
	m.engine.do(func() {
		if m.inDial, confirmed = false, m.trusted; !m.decided {
			m.changed()
		}
	})
	return confirmed
}

// Status returns the connection's path, and waits until that is known.
func (m *Member) Status() ledger.Status { return m.entry.Status() }
