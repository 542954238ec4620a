package shm

import (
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

// sessions returns the two ends of one, and so many links between them.
func sessions(t *testing.T, links int) (clients *session, writers, readers []*link.Link) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	require.NoError(t, err)
	var ends [2]*session
	for r, fd := range fds {
		s, err := adopt(fd, nil, nil)
		require.NoError(t, err)
		t.Cleanup(s.Close)
		ends[r], _ = s.Channel.(*session)
		ends[r].role = role(r)
	}
	spec := link.Spec{Size: 4096}
	for range links {
		token, await, err := ends[server].OfferLink(spec)
		require.NoError(t, err)
		writer, err := await(t.Context())
		require.NoError(t, err)
		t.Cleanup(writer.Free)
		catchUp(t, ends[client])
		reader, err := ends[client].JoinLink(t.Context(), spec, token, 0)
		require.NoError(t, err)
		t.Cleanup(reader.Free)
		writers, readers = append(writers, writer), append(readers, reader)
	}
	return ends[client], writers, readers
}

// catchUp has a session act on all that it has been sent, and returns how many messages that was.
func catchUp(t *testing.T, s *session) int {
	s.reading.Lock()
	defer s.reading.Unlock()
	before := s.peeked
	require.NoError(t, s.raw.Control(func(fd uintptr) { s.drain(fd) }))
	require.NoError(t, s.err)
	return (s.peeked - before) / wire.MessageSize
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

func TestNewsAfterADoorbellHasBeenAnsweredRingsAgain(t *testing.T) {
	leak.Check(t)
	s, writers, readers := sessions(t, linksPerWord+1)
	for round, i := range []int{0, linksPerWord, linksPerWord, 0} {
		var sleeper tasks.Group
		pos := ringbuf.Pos(round + 1)
		sleepAndPublish(t, &sleeper, readers[i], writers[i], pos)
		// A poller that comes and goes meanwhile leaves the doorbell to be answered.
		s.arena.Watched(true)
		s.arena.Watched(false)
		assert.Equal(t, 1, catchUp(t, s))
		sleeper.Wait()
	}
}
