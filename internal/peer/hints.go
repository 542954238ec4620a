package peer

import (
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/wire"
)

// A dialer gives its hint before it connects, and its call after. So a connection that
// has been accepted is a plain client's once all the hints that came before it have had
// their calls. Nothing waits for that but the report of its path.

// hint is a dial that is coming.
type hint struct {
	peer    *Peer // nil if it came in a request for a session
	process wire.ProcessID
	call    wire.CallID
	number  uint64
	timer   *time.Timer
}

// hints is what a listener knows of the dials that are coming.
type hints struct {
	open      []*hint // the oldest first
	last      uint64
	undecided []*Member // in the order of their accepts
}

// siblingMemory is how long a shared port takes no hints after another listener has got
// a connection that was hinted here.
const siblingMemory = time.Minute

// note keeps a hint, or returns the code to refuse it with.
func (d *Doors) note(t link.Transport, h *hint) reason.Code {
	switch {
	case d.closed || d.listener == nil:
		return reason.PlainPeer
	case d.engine.Ledger.Drained(t.Kind()) != nil:
		return reason.Drained
	case d.hidden.Load() != nil:
		return reason.Wrapped
	case d.binding.Deferred, !d.listener.Prompt(), !d.siblingSeen.IsZero() && time.Since(d.siblingSeen) < siblingMemory:
		return reason.NotBusy // the dial would wait in vain
	case len(d.hints.open) >= maxEarly:
		return reason.Busy
	}
	if h.peer != nil {
		h.peer.use() // the listener may close between the connection and its call
	}
	d.hints.last++
	h.number, d.hints.open = d.hints.last, append(d.hints.open, h)
	h.timer = d.engine.in(d.settings.SetupTimeout, func() { d.forget(func(other *hint) bool { return other == h }) })
	return ""
}

func (d *Doors) forgetCall(call wire.Message) {
	d.forget(func(h *hint) bool { return h.process == call.Process && h.call == call.Call })
}

// adoptHint has the hint that a process gave without a session keep its new one.
func (d *Doors) adoptHint(process wire.ProcessID, p *Peer) {
	for _, h := range d.hints.open {
		if h.peer == nil && h.process == process {
			h.peer = p
			p.use()
		}
	}
	d.shutIfDone()
}

// forgetRequest ends and returns the hint that a process gave while it had no session.
func (d *Doors) forgetRequest(process wire.ProcessID) (found *hint) {
	d.forget(func(h *hint) bool {
		match := h.peer == nil && h.process == process
		if match {
			found = h
		}
		return match
	})
	return found
}

// forget ends the hints that match, and decides the connections that waited only for those.
func (d *Doors) forget(match func(*hint) bool) {
	h := &d.hints
	h.drop(match)
	for len(h.undecided) > 0 && (len(h.open) == 0 || h.undecided[0].afterHint < h.open[0].number) {
		h.undecided[0].decidePlain()
		h.undecided[0], h.undecided = nil, h.undecided[1:]
	}
	d.shutIfDone()
}

func (all *hints) drop(match func(*hint) bool) {
	all.open = slices.DeleteFunc(all.open, func(h *hint) bool {
		if !match(h) {
			return false
		}
		if h.timer.Stop(); h.peer != nil {
			h.peer.release()
		}
		return true
	})
}

func (d *Doors) awaitHints(m *Member) {
	if len(d.hints.open) == 0 {
		m.decidePlain()
	} else if !m.decided && !m.bound {
		m.afterHint, d.hints.undecided = d.hints.last, append(d.hints.undecided, m)
	}
}

func (m *Member) decidePlain() {
	if !m.decided && !m.bound {
		m.report(ledger.Status{Why: m.why})
		m.changed()
	}
}
