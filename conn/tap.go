package conn

import (
	"errors"
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/tap"
	"github.com/go-rdma/rdma/ringbuf"
)

// ringTap implements [tap.Tap].
type ringTap struct{ c *Conn }

func init() {
	tap.Of = func(c net.Conn) tap.Tap {
		if fast, ok := c.(*Conn); ok {
			return &ringTap{fast}
		}
		return nil
	}
}

func (t *ringTap) Link() fabric.Link { return t.c.s.link }

func (t *ringTap) Spin() time.Duration { return t.c.s.settings.Spin }

func (t *ringTap) TryRead(p []byte, looks int) int {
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

func (t *ringTap) TryWrite(head, body []byte) bool {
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

func (t *ringTap) OnRings() bool { return t.c.s.rd.load() == 0 }

func (t *ringTap) Reserve() ([]byte, error) {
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

func (t *ringTap) Commit(n int) {
	s := t.c.s
	s.wr.ring.Advance(n)
	s.publish()
	s.wr.mu.Unlock()
}

func (t *ringTap) Peek() ([]byte, error) {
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

func (t *ringTap) Discard(n int) {
	if n > 0 {
		t.c.s.consume(n)
	}
	t.c.s.rd.mu.Unlock()
}
