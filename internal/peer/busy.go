package peer

import (
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
)

// A stream that is busy, and has never had a link, tries for one from both its ends.
//
// The dialer calls the door of the address that it has dialed. That fails if another
// process has the door, or the address is a virtual one. So it also opens a door at its
// own address, which the acceptor calls. Where the two calls cross, the dialer's wins.
// But one that may be waiting at another process's door gives way, and says so.

const (
	// firstTry is the pause after the first try, which doubles up to twice Timing.Retry.
	// An acceptor also waits as long before it, since the dialer's call is the usual one.
	firstTry = 2 * time.Millisecond
	// maxTries bounds those that are refused for a lasting reason, and so what a plain peer
	// costs. Those during an outage do not count. By default the first promptTries take 24 s.
	// The rest take a quarter of an hour, since the far end may become busy much later.
	maxTries, promptTries = 32, 16
	// maxAnswers bounds the calls that are answered and then lead to no marker.
	maxAnswers = 4
	// stillBusy is how long after the stream's last word tries go on.
	stillBusy = time.Second
)

// seeking is a member's tries for its first link. One timer makes them, one at a time.
type seeking struct {
	noticed  atomic.Bool // the stream has been busy since the last try
	lastBusy time.Time
	active   bool // a try is in progress or scheduled
	retry    *time.Timer
	next     time.Time
	cancel   context.CancelFunc // ends the try in progress; nil between tries

	made, refused int  // tries in all, and those that count
	holding       bool // a bulk stream should wait for this one
	answers       int

	own     *Doors // a dialer's, for the acceptor's call
	ownFor  []link.Transport
	invited bool  // the dialer has sent an invitation
	inviter *Peer // that the acceptor has had one from
	shared  *Peer // the same, once tried: it is kept while its calls only cross the dialer's
}

// NotBusy is the reason of a stream that has made no try yet.
var NotBusy = reason.New(reason.NotBusy, "the connection has not been busy yet")

// seeks reports whether the stream needs a call, and may have more.
func (m *Member) seeks() bool {
	return sock.Unsupported == nil && !m.closed && m.pinned == nil && !m.verified && (!m.bound || !m.answered) &&
		m.refused < maxTries && m.answers < maxAnswers && m.proposals.badProofs < maxBadProofs && !m.proposals.over
}

// isBare reports whether no marker of an earlier call can still travel.
func (m *Member) isBare() (bare bool) {
	m.stream.Apply(func(s *path.Stream) { bare = s.IsBare() })
	return bare
}

// Busy takes the stream's word that it is busy. It is cheap to repeat.
func (m *Member) Busy() {
	if m.noticed.Load() {
		return
	}
	m.engine.do(func() {
		if m.starved && m.comeback != nil {
			m.noticed.Store(true)
			m.comeback.hurry()
		}
		if !m.seeks() {
			return
		}
		if m.noticed.Store(true); m.active {
			return
		}
		m.active = true
		if m.made == 0 && !m.dialed {
			m.next = time.Now().Add(firstTry)
		} else if m.made == 0 {
			m.holding = true
			m.changed()
		}
		m.schedule()
	})
}

func (m *Member) schedule() {
	if wait := time.Until(m.next); m.retry == nil {
		m.retry = time.AfterFunc(wait, m.try)
	} else {
		m.retry.Reset(wait)
	}
}

// rest ends the tries until the stream says again that it is busy.
func (m *Member) rest() {
	m.active, m.holding, m.inviter = false, false, nil
	m.noticed.Store(false)
	m.closeOwnDoors()
	m.changed()
}

// endSeeking is for a member that has been answered for, or closed.
func (m *Member) endSeeking() {
	switch {
	case m.cancel != nil:
		m.cancel()
		m.holding = false
		m.closeOwnDoors()
	case m.active && m.retry.Stop():
		m.rest()
	}
}

// lasts reports whether a refusal is likely to hold for the life of the stream.
func lasts(code reason.Code) bool {
	return !slices.Contains([]reason.Code{
		reason.NoAnswer, reason.NoDevice, reason.DeviceDown, reason.NoRoute, reason.PathFailed, reason.SetupFailed,
		reason.Drained, reason.Memlock, reason.Memory, reason.Busy, reason.Closed,
	}, code)
}

// try runs on the timer's goroutine.
func (m *Member) try() {
	ctx, cancel := context.WithCancel(context.Background())
	defer cancel()
	var wanted bool
	m.engine.do(func() {
		if m.noticed.Swap(false) {
			m.lastBusy = time.Now()
		}
		if wanted = m.seeks() && time.Since(m.lastBusy) < stillBusy; wanted {
			m.cancel = cancel
		} else {
			m.rest()
		}
	})
	if !wanted {
		return
	}
	why := m.search(ctx)
	m.engine.do(func() {
		m.cancel, m.holding = nil, false
		pause := min(firstTry<<min(m.made, promptTries), 2*m.engine.Timing.Retry)
		if late := m.refused - promptTries; late > 0 {
			pause <<= min(late, 4)
		}
		if m.made++; m.inviter != nil {
			pause = 0
		}
		if m.next = time.Now().Add(pause); why != nil && lasts(why.Code) && !m.awaitsCall(why) {
			m.refused++
		} else if why != nil {
			m.engine.reclaim(why)
		}
		if why != nil && m.decided && !m.bound && !m.verified {
			m.explain(why)
		}
		if m.seeks() {
			m.changed()
			m.schedule()
		} else {
			m.rest()
		}
	})
}

// awaitsCall reports whether a dialer's failed try says nothing of its acceptor's call, and so
// does not count: it has sent nothing and cannot see an outage, or the dialer could not
// spare a descriptor for its door.
func (m *Member) awaitsCall(why *reason.Error) bool {
	return m.own != nil && slices.ContainsFunc(m.own.doors, func(d *door) bool {
		shut := d.whyShut.Load()
		return shut != nil && shut.Code == reason.Busy || shut == nil && why.Code == reason.NotAllowed && d.transport.Kind() == transport.RDMA
	})
}

// explain gives the reason for a try that has failed. An acceptor calls every busy client,
// so it does not blame one for having no door. A verdict on the route says more than a door
// that cannot be found, such as that of a virtual address.
func (m *Member) explain(why *reason.Error) {
	switch {
	case route.IsVerdict(why.Code):
		m.why = why
		m.report(ledger.Status{Why: why})
	case route.IsVerdict(m.why.Code):
	case m.dialed && why != errCrossed, why.Code == reason.Namespace:
		m.report(ledger.Status{Why: why})
	case !m.dialed && (m.why.Code == reason.NotBusy || m.why.Code == reason.SharedPort) && m.answers == 0:
		m.why = m.doors.whyPlain(m.tcp, true)
		m.report(ledger.Status{Why: m.why})
	}
}

// onInvite takes a dialer's word that a session which exists leads to it.
func (p *Peer) onInvite(invite wire.Message) {
	m := p.engine.accepted[place{p.door.Namespace, invite.Ends}]
	if m == nil || !m.active {
		return
	}
	if m.inviter = p; m.cancel == nil && m.retry.Stop() {
		m.retry.Reset(0)
	}
}

// caller is a process that calls for connections which it has accepted.
type caller struct {
	doorKey   // with the host, on RDMA
	transport link.Transport
	process   wire.ProcessID
}

// invite has an acceptor use the session that it has already, where it would otherwise keep
// one for each connection. It does so once, since anybody can claim to be that process.
func (m *Member) invite(c caller, through *Peer, ends wire.Ends) bool {
	known := m.engine.callers[c]
	if known == nil || known == through || m.invited {
		return false
	}
	m.invited = true
	known.send(wire.Message{Kind: wire.Invite, Ends: ends})
	return true
}

// belongsTo records whose session it is.
func (p *Peer) belongsTo(c caller) {
	if p.engine.callers[c] == nil && p.caller == nil && p.err == nil {
		p.caller = &c
		p.engine.callers.put(c, p)
	}
}
