package conn

import (
	"errors"
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/ringbuf"
)

// Tap lets a protocol on top of a connection use its rings in place or without
// blocking, and reach the link under them.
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

// TryRead reads what the ring holds, after polling for as long as so many looks
// at memory take, at least once. It returns zero if there is nothing, and whenever
// only Read can tell what comes next.
func (t *Tap) TryRead(p []byte, looks int) int {
	s := t.c.s
	if !s.rd.mu.TryLock() {
		return 0
	}
	defer s.rd.mu.Unlock()
	if s.rd.load() != 0 {
		return 0
	}
	if s.rd.ring.Data().Length == 0 {
		for arrived := s.rd.ring.Arrived(); s.link.Poll(fabric.Reading) == arrived; {
			if looks -= s.traits.PollCost; looks <= 0 {
				return 0
			}
		}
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
			n := fabric.Copy(w.ring.Space().In(w.memory), p[:min(len(p), s.traits.Chunk)])
			s.advance(n)
			p = p[n:]
		}
	}
	s.publish()
	return true
}

// OnRings reports whether TryRead can still find anything.
func (t *Tap) OnRings() bool { return t.c.s.rd.load() == 0 }

// Reserve waits for room in the outgoing ring and lends it until Commit. All else
// that writes or closes waits meanwhile, so the caller must not block. It lends
// nothing if there is an error, or if the stream has left the ring.
func (t *Tap) Reserve() ([]byte, error) {
	s := t.c.s
	s.wr.enter()
	space, err := s.awaitSpace(1)
	if err == nil {
		return space[:min(len(space), s.traits.Chunk)], nil
	}
	s.wr.mu.Unlock()
	if errors.Is(err, errUseLifeline) {
		return nil, nil
	}
	return nil, t.c.wrap("write", err)
}

// Commit sends the first n bytes that Reserve lent.
func (t *Tap) Commit(n int) {
	s := t.c.s
	s.wr.ring.Advance(n)
	s.publish()
	s.wr.mu.Unlock()
}

// Peek is Reserve for the incoming ring, until Discard. The peer may be able to
// change the bytes, so the caller looks at each only once.
func (t *Tap) Peek() ([]byte, error) {
	s := t.c.s
	s.rd.mu.Lock()
	data, err := s.awaitData()
	if err == nil {
		return data[:min(len(data), s.traits.Chunk)], nil
	}
	s.rd.mu.Unlock()
	if errors.Is(err, errUseLifeline) {
		return nil, nil
	}
	return nil, t.c.wrap("read", err)
}

// Discard consumes the first n bytes that Peek lent.
func (t *Tap) Discard(n int) {
	if n > 0 {
		t.c.s.consume(n)
	}
	t.c.s.rd.mu.Unlock()
}
