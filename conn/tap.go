package conn

import (
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/ringbuf"
)

// Tap lets a protocol on top of a connection use its rings without blocking, and
// reach the link under them.
type Tap struct{ c *Conn }

// TapOf returns nil unless c is a *Conn.
func TapOf(c net.Conn) *Tap {
	if fast, ok := c.(*Conn); ok {
		return &Tap{fast}
	}
	return nil
}

// Link returns the link, whose rings and marks stay the connection's own.
func (t *Tap) Link() fabric.Link { return t.c.s.link }

// Spin returns the longest that a wait should poll.
func (t *Tap) Spin() time.Duration { return t.c.s.settings.Spin }

// TryRead reads what the ring holds. It returns zero if there is nothing, and
// whenever only Read can tell what comes next.
func (t *Tap) TryRead(p []byte) int {
	s := t.c.s
	if !s.rd.mu.TryLock() {
		return 0
	}
	defer s.rd.mu.Unlock()
	if s.rd.load() != 0 {
		return 0
	}
	if s.rd.ring.Data().Length == 0 && s.link.Poll(fabric.Reading) == s.rd.ring.Arrived() {
		return 0
	}
	data := s.data(0)
	n := fabric.Copy(p, data[:min(len(data), s.traits.Chunk)])
	if n > 0 {
		s.consume(n)
	}
	return n
}

// TryWrite writes head and body if the ring has room for both now, and reports
// whether it did.
func (t *Tap) TryWrite(head, body []byte) bool {
	s := t.c.s
	w := &s.wr
	w.mu.Lock()
	defer w.mu.Unlock()
	fits := func() bool {
		return w.ring.Written()+ringbuf.Pos(len(head)+len(body)) <= w.ring.Credited()+ringbuf.Pos(s.size)
	}
	if w.busy || w.load() != 0 || !fits() && (!s.refreshCredit() || !fits()) {
		return false
	}
	for _, p := range [...][]byte{head, body} {
		for len(p) > 0 {
			n := fabric.Copy(w.ring.Space().In(w.memory), p)
			w.ring.Advance(n)
			p = p[n:]
		}
	}
	s.publish()
	return true
}

// OnRings reports whether TryRead can still find anything.
func (t *Tap) OnRings() bool { return t.c.s.rd.load() == 0 }
