package shm

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// fill sends numbered messages from first on, until some wait in the backlog. It returns the next number.
func fill(s *session, first wire.CallID) (next wire.CallID) {
	for next = first; ; {
		s.Send(wire.Message{Kind: wire.Ping, Call: next})
		next++
		s.sending.Lock()
		waiting := len(s.out.bytes)
		s.sending.Unlock()
		if waiting > 0 {
			return next
		}
	}
}

func TestLinksAreMadeWhileTheSocketIsFull(t *testing.T) {
	leak.Check(t)
	ends := sessionPair(t)
	type offered struct {
		spec  link.Spec
		token wire.Token
		link  *link.Link
		after wire.CallID // the message that follows its chunk
	}
	var offers []offered
	var next wire.CallID
	for _, size := range []ringbuf.Size{4 << 10, 8 << 10, 16 << 10} { // each takes a chunk
		o := offered{spec: link.Spec{Size: size}}
		next = fill(ends[server], next)
		o.token, o.link = offer(t, ends[server], o.spec)
		o.after = next
		offers = append(offers, o)
	}
	next = fill(ends[server], next)

	for call := range next {
		m, err := ends[client].Receive(t.Context())
		require.NoError(t, err)
		require.Equal(t, call, m.Call)
		if len(offers) > 0 && offers[0].after == call {
			o := offers[0]
			offers = offers[1:]
			o.link.Out[0] = byte(len(offers) + 1)
			assert.Equal(t, o.link.Out[0], join(t, ends[client], o.spec, o.token).In[0])
		}
	}
	assert.Empty(t, offers)
}

func TestAChunkThatWaitsIsClosedWithItsSession(t *testing.T) {
	leak.Check(t)
	s := sessionPair(t)[server]
	fill(s, 0)
	offer(t, s, link.Spec{Size: 4 << 10})
	s.sending.Lock()
	defer s.sending.Unlock()
	assert.Len(t, s.out.chunks, 1)
}
