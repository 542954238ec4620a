package conn

import (
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/ringio"
	"github.com/go-rdma/rdma/ringbuf"
)

// Lender is for the packages of this module.
func (c *Conn) Lender() ringio.Lender { return lender{c} }

// Poller is for the packages of this module.
func (c *Conn) Poller() ringio.Poller { return &poller{c: c} }

// lender implements [ringio.Lender].
type lender struct{ c *Conn }

func (l lender) Reserve() ([]byte, error) {
	s := l.c.s
	s.wr.enter()
	s.rewindIfEmpty()
	space, err := s.awaitSpace(1)
	if space != nil {
		return space[:min(len(space), s.wr.link.chunk)], nil
	}
	s.leaveWriter()
	return nil, l.c.wrap("write", err)
}

func (l lender) Commit(n int) {
	s := l.c.s
	s.wr.ring.Advance(n)
	s.publish()
	s.leaveWriter()
}

func (l lender) Flush() {
	s := l.c.s
	s.wr.enter()
	s.secure()
	s.leaveWriter()
}

func (l lender) Peek() ([]byte, error) {
	s := l.c.s
	s.rd.turn.Lock()
	data, _, err := s.next(nil, true)
	if data != nil {
		return data[:min(len(data), s.rd.link.chunk)], nil
	}
	s.leaveReader()
	return nil, l.c.wrap("read", err)
}

func (l lender) Discard(n int) {
	if n > 0 {
		l.c.s.consume(n)
	}
	l.c.s.leaveReader()
}

// poller implements [ringio.Poller].
type poller struct {
	c      *Conn
	polled link.Driver // during a stretch of polling
}

func (p *poller) TryRead(buf []byte, looks int) int {
	s := p.c.s
	r := &s.rd
	if !r.turn.TryLock() {
		return 0
	}
	defer s.leaveReader()
	if r.lease != nil && r.load() == 0 && r.ring.Data().Length == 0 {
		for arrived := r.ring.Arrived(); r.link.Poll(link.Arrived) <= arrived; {
			if looks -= r.link.pollCost; looks <= 0 {
				return 0
			}
		}
	}
	data, n, _ := s.next(buf, false)
	if data != nil {
		n = s.copyRing(buf, data)
	}
	return n
}

func (p *poller) TryWrite(head, body []byte) bool {
	s := p.c.s
	w := &s.wr
	if !w.turn.TryLock() {
		return false
	}
	// The caller holds locks that the chores may need, by way of a card's handler.
	defer func() {
		if w.turn.Unlock(); w.choresDue.Load() {
			go s.doWritersChores()
		}
	}()
	if w.busy || w.lease == nil || w.load() != 0 {
		return false
	}
	s.rewindIfEmpty()
	end := w.ring.Written() + ringbuf.Pos(len(head)+len(body))
	if end > w.ring.End() && (w.ring.Credit(w.link.Position(link.Credit)) != nil || end > w.ring.End()) {
		return false
	}
	for _, part := range [...][]byte{head, body} {
		for len(part) > 0 {
			n := link.Copy(w.ring.Space().In(w.link.memory), part[:min(len(part), w.link.chunk)])
			s.advance(n)
			part = part[n:]
		}
	}
	s.publish()
	return true
}

func (p *poller) Polling(on bool) {
	if on {
		if l := p.c.s.newest(); l != nil {
			p.polled = l.Driver
		}
	}
	if p.polled != nil {
		p.polled.Polling(on)
	}
	if !on {
		p.polled = nil
	}
}

func (p *poller) State() ringio.State {
	s := p.c.s
	return ringio.State{Reading: s.rd.onRing.Load(), Writing: s.wr.onRing.Load(), Spin: s.settings.Spin, Lifeline: s.lifeline}
}

func (p *poller) Claim() *link.Link {
	l := p.c.s.newest()
	if l == nil || l.Has(peer.Over) {
		return nil
	}
	l.Claim()
	return l.Link
}

func (s *stream) newest() *lease {
	s.mu.Lock()
	defer s.mu.Unlock()
	if n := len(s.leases); n > 0 {
		return s.leases[n-1]
	}
	return nil
}
