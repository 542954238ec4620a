package shm

import (
	"fmt"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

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

func TestASenderHearsOfRoomOnceItsReaderHasCaughtUp(t *testing.T) {
	for _, buffer := range []int{4 << 10, 16 << 10, 32 << 10, 36 << 10, 64 << 10, 100 << 10, 208 << 10} {
		t.Run(fmt.Sprint(buffer), func(t *testing.T) {
			leak.Check(t)
			ends, random := sessionPairWith(t, buffer), rand.New(rand.NewPCG(uint64(buffer), 0))
			ping := wire.Message{Kind: wire.Ping}
			var batch []byte
			for range 380 {
				batch = ping.Append(batch)
			}
			require.NoError(t, ends[server].raw.Control(func(fd uintptr) {
				sent := 0
				// put sends the rest of a torn message as the first of these.
				put := func(messages int) unix.Errno {
					n, errno := send(fd, batch[sent%wire.MessageSize:messages*wire.MessageSize])
					if errno == 0 {
						sent += n
					}
					return errno
				}
				for round := range 400 {
					// The kernel counts a batch in full until its last byte is taken.
					_ = put(1 + random.IntN(100))
					for range random.IntN(7) {
						_ = put(380)
					}
					errno := put(1)
					for errno == 0 {
						errno = put(1)
					}
					require.Equal(t, unix.EAGAIN, errno)
					readAll(t, ends[client])
					ready, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0)
					require.NoError(t, err)
					require.Equal(t, 1, ready, "round %d", round)
				}
			}))
		})
	}
}

// readAll has a session read and drop all that it has been sent.
func readAll(t *testing.T, s *session) {
	s.reading.Lock()
	defer s.reading.Unlock()
	for more := true; more; s.inbox = s.inbox[:0] {
		require.NoError(t, s.raw.Control(func(fd uintptr) { more = s.drain(fd) }))
	}
	require.NoError(t, s.err)
}

// requireAborted requires the client to get messages that are numbered from zero and then the session's
// end, and the server the cause. It returns the number of messages.
func requireAborted(t *testing.T, ends [2]*session, cause error) (n wire.CallID) {
	m, err := ends[client].Receive(t.Context())
	for ; err == nil; m, err = ends[client].Receive(t.Context()) {
		require.Equal(t, n, m.Call)
		n++
	}
	require.ErrorIs(t, err, errPeerLeft)
	_, err = ends[server].Receive(t.Context())
	require.ErrorIs(t, err, cause)
	return n
}

func TestAChunkThatCannotBeSentEndsTheSessionWithTheCause(t *testing.T) {
	leak.Check(t)
	ends := sessionPair(t)
	s := ends[server]
	before := fill(s, 0)
	offer(t, s, link.Spec{Size: 4 << 10})
	s.sending.Lock()
	s.out.chunks[0].memory.CloseFile() // sendmsg then fails, as it does with too many descriptors in flight
	s.sending.Unlock()
	fill(s, before)

	assert.LessOrEqual(t, requireAborted(t, ends, unix.EBADF), before, "nothing follows the lost chunk")
}

func TestNothingFollowsABacklogThatWasDropped(t *testing.T) {
	leak.Check(t)
	ends := sessionPair(t)
	s := ends[server]
	next := fill(s, 0)
	for range baseBacklog/wire.MessageSize + 1 {
		s.Send(wire.Message{Kind: wire.Ping, Call: next})
		next++
	}
	s.Send(wire.Message{Kind: wire.Ping, Call: next})

	assert.Less(t, requireAborted(t, ends, link.ErrBacklog), next)
}
