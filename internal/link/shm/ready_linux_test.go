package shm

import (
	"runtime"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// sessionPair returns the two ends of one, by role.
func sessionPair(t *testing.T) [2]*session { return sessionPairWith(t, 0) }

// sessionPairWith is that on a host with another default for send buffers, unless it is zero.
func sessionPairWith(t *testing.T, sendBuffer int) (ends [2]*session) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	for r, fd := range fds {
		if sendBuffer != 0 {
			require.NoError(t, unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_SNDBUF, sendBuffer/2)) // the kernel doubles it
		}
		s, err := adopt(fd, nil, nil)
		require.NoError(t, err)
		t.Cleanup(s.Close)
		ends[r], _ = s.Channel.(*session)
		ends[r].role = role(r)
	}
	return ends
}

func offer(t *testing.T, s *session, spec link.Spec) (wire.Token, *link.Link) {
	token, await, err := s.OfferLink(spec)
	require.NoError(t, err)
	l, err := await(t.Context())
	require.NoError(t, err)
	t.Cleanup(l.Free)
	return token, l
}

func join(t *testing.T, s *session, spec link.Spec, token wire.Token) *link.Link {
	l, err := s.JoinLink(t.Context(), spec, token, 0)
	require.NoError(t, err)
	t.Cleanup(l.Free)
	return l
}

// sessions returns the client's end of one, and so many links to it from the server.
func sessions(t *testing.T, links int) (clients *session, writers, readers []*link.Link) {
	ends, spec := sessionPair(t), link.Spec{Size: 4096}
	for range links {
		token, writer := offer(t, ends[server], spec)
		catchUp(t, ends[client])
		writers, readers = append(writers, writer), append(readers, join(t, ends[client], spec, token))
	}
	return ends[client], writers, readers
}

// catchUp has a session act on all that it has been sent, and returns how many messages that was.
func catchUp(t *testing.T, s *session) int {
	s.reading.Lock()
	defer s.reading.Unlock()
	before := s.peeked.bytes
	require.NoError(t, s.raw.Control(func(fd uintptr) { s.drain(fd) }))
	require.NoError(t, s.err)
	return (s.peeked.bytes - before) / wire.MessageSize
}

// sleepAndPublish returns once the reader has been asleep, with a new waker, and has been sent a byte.
func sleepAndPublish(t *testing.T, sleepers *tasks.Group, reader, writer *link.Link, pos ringbuf.Pos) {
	waker := link.NewWaker()
	sleepers.Go(func() { reader.Sleep(link.Arrived, pos, &waker) })
	d, _ := writer.Driver.(*driver)
	require.Eventually(t, func() bool { return d.mine[link.Arrived].want.Load() != 0 }, time.Minute, 100*time.Microsecond)
	require.True(t, d.Publish(pos))
}

func TestOneDoorbellServesAChunkAndAnAwakePeerGetsNone(t *testing.T) {
	leak.Check(t)
	s, writers, readers := sessions(t, firstSlots+linksPerWord+3) // two chunks, with two ready words in use in each
	publish := func(pos ringbuf.Pos) (sleepers *tasks.Group) {
		sleepers = new(tasks.Group)
		for i, reader := range readers {
			sleepAndPublish(t, sleepers, reader, writers[i], pos)
		}
		return sleepers
	}

	sleepers := publish(1)
	assert.Equal(t, 2, catchUp(t, s))
	sleepers.Wait()

	s.arena.Watched(true)
	sleepers = publish(2)
	assert.Zero(t, catchUp(t, s))
	s.arena.Watched(false)
	assert.True(t, s.arena.Sweep())
	sleepers.Wait()
	assert.False(t, s.arena.Sweep())

	sleepers = publish(3)
	assert.Equal(t, 2, catchUp(t, s))
	sleepers.Wait()
}

func TestADoorbellOnItsWayOutlastsAPoller(t *testing.T) {
	leak.Check(t)
	s, writers, readers := sessions(t, linksPerWord+1)
	for pos := ringbuf.Pos(1); pos <= 2; pos++ {
		var sleepers tasks.Group
		sleepAndPublish(t, &sleepers, readers[0], writers[0], pos)
		s.arena.Watched(true)
		s.arena.Watched(false)
		sleepAndPublish(t, &sleepers, readers[linksPerWord], writers[linksPerWord], pos)
		assert.Equal(t, 1, catchUp(t, s))
		sleepers.Wait()
	}
}

// Any doorbell makes up for one that was lost, so steady traffic would hide the loss.
func TestNewsThatComesDuringASweepRingsAgain(t *testing.T) {
	leak.Check(t)
	s, writers, readers := sessions(t, firstSlots)
	// post does what a call does before it sleeps.
	post := func(i int, until ringbuf.Pos) link.Waker {
		d, _ := readers[i].Driver.(*driver)
		w := link.NewWaker()
		d.setWaker(link.Arrived, w)
		d.theirs[link.Arrived].want.Store(uint64(until))
		return w
	}
	for pos := ringbuf.Pos(1); pos <= 500; pos++ {
		late, early := post(0, pos), post(linksPerWord, pos)
		for i := linksPerWord; i < firstSlots; i++ {
			if i > linksPerWord {
				post(i, pos)
			}
			writers[i].Publish(pos)
		}
		var writer tasks.Group
		var watching atomic.Bool
		writer.Go(func() {
			// When the sweep wakes the second word's first sleeper, it has passed the first word, and goes on for a while.
			for watching.Store(true); len(early.C) == 0; {
				runtime.Gosched()
			}
			writers[0].Publish(pos)
		})
		for !watching.Load() {
			runtime.Gosched()
		}
		catchUp(t, s)
		writer.Wait()
		catchUp(t, s)
		require.Len(t, late.C, 1, "round %d", pos)
	}
}
