package peer

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
)

// When a budget is used up, links pass from idle streams to busy ones. A refusal of a busy
// stream takes the links of those that have been idle longest, and its next try finds the
// memory, which new dials are kept from meanwhile. A stream that is without a link for want of
// memory asks again only when it is busy.

// reclaimAtOnce is how many links one refusal takes. A busy stream may need a session too.
const reclaimAtOnce = 2

// activity is when a stream with a link was last seen to have moved a byte. Streams are
// looked at only when memory is short.
type activity struct {
	bytes uint64
	at    time.Time
}

func (m *Member) bytesMoved() (n uint64) {
	ways := m.Traffic()
	for _, traffic := range append(ways.By[:], ways.Overflow) {
		n += traffic.Read + traffic.Written
	}
	return n
}

func isShortage(code reason.Code) bool { return code == reason.Memlock || code == reason.Memory }

// reclaim takes the error that has kept a busy stream from a link.
func (e *Engine) reclaim(err error) {
	if !errors.Is(err, budget.ErrShort) {
		return
	}
	code, now, idleAfter := reason.Of(err).Code, time.Now(), e.Timing.Retry/4
	if now.Sub(e.lastLook) > idleAfter/4 {
		e.lastLook = now
		for m, last := range e.linked {
			if bytes := m.bytesMoved(); bytes != last.bytes {
				e.linked[m] = activity{bytes, now}
			}
		}
		e.idle = slices.DeleteFunc(slices.Collect(maps.Keys(e.linked)), func(m *Member) bool {
			return now.Sub(e.linked[m].at) < idleAfter
		})
		slices.SortFunc(e.idle, func(a, b *Member) int { return cmp.Compare(now.Sub(e.linked[b].at), now.Sub(e.linked[a].at)) })
		e.in(idleAfter/4, func() { e.idle = nil })
	}
	why := reason.New(code, "the connection was idle, and has given its link to a busy one")
	for taken := 0; taken < reclaimAtOnce && len(e.idle) > 0; e.idle = e.idle[1:] {
		m := e.idle[0]
		if l := m.lease; l != nil && !l.Claimed() && drawsOn(l.Transport, code) && m.bytesMoved() == e.linked[m].bytes {
			l.link.fail(why, 0, true)
			e.reserved = failure{why: reason.New(code, "what is left is kept for a busy connection"), until: now.Add(e.Timing.Retry)}
			taken++
		}
	}
}

// drawsOn reports whether a kind of link takes from the budget that refuses with that code.
func drawsOn(kind transport.Kind, code reason.Code) bool {
	return code == reason.Memory || kind == transport.RDMA
}

// yieldToBusy returns a reason if a stream may not have a link made, because the memory for it
// has been freed for busy ones. A steady flow of dials would otherwise starve those.
func (p *Peer) yieldToBusy(busy bool) *reason.Error {
	if r := p.engine.reserved; !busy && r.why != nil && time.Now().Before(r.until) && drawsOn(p.transport.Kind(), r.why.Code) {
		return r.why
	}
	return nil
}

// checkLimits declines a dial that would get no link, before it has cost the server anything.
// Its stream stays bare, and calls again if it is ever busy.
func (p *Peer) checkLimits(m *Member, call wire.Message) (why *reason.Error) {
	if call.Flags&(wire.Busy|wire.Again) != 0 {
		return nil
	}
	ring, _ := m.wish(p)
	err := p.session.CheckLimits(min(ring, call.Ring))
	p.engine.do(func() {
		if len(p.free) > 0 {
			return
		}
		if why = p.yieldToBusy(false); err != nil {
			why = reason.Of(err)
		}
	})
	return why
}
