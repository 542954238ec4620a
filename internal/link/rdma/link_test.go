package rdma_test

import (
	"math"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/ringbuf"
)

// shortStall is for tests that wait for a watchdog.
const shortStall = 700 * time.Millisecond

// variedStreams returns streams whose rings, queues and ways of waiting depend
// on the seed.
func (r *rig) variedStreams(seed uint64) (client, server *stream) {
	r.ring = ringbuf.Size(settings.MinRingSize << (seed % 11))
	for i, h := range r.hosts() {
		if seed>>i&1 == 0 {
			h.Queues = tinyQueues
		}
	}
	client, server = r.streams()
	client.spins, server.spins = int(seed%3), int(seed%5)
	return client, server
}

// With both applications in a call, no completion may be left to come lazily.
func TestStreamsFlowBothWaysWithoutDelay(t *testing.T) {
	leak.Check(t)
	eachSeed(t, 88, strict, func(t *testing.T, r *rig, seed uint64) {
		client, server := r.variedStreams(seed)
		require.NoError(t, exchange(client, server, seed, min(20*len(client.Out), 100000)))
	})
}

func TestLargeWritesAreCut(t *testing.T) {
	r := newRig(t, sim.Seeded(1))
	r.ring = 1 << 20
	client, server := r.streams()
	p := payload(1, 1<<20)
	require.NoError(t, client.write(p))
	require.NoError(t, server.expect(p))
}

func TestPingPongTakesOneInlineRequestPerMessage(t *testing.T) {
	const rounds, size = 500, 32
	c := strict(1)
	c.Inline = size
	r := newRig(t, c)
	client, server := r.streams()
	before := r.client.Counts()
	for i := range uint64(rounds) {
		p := payload(i, size)
		require.NoError(t, client.write(p))
		require.NoError(t, server.expect(p))
		require.NoError(t, server.write(p))
		require.NoError(t, client.expect(p))
	}
	after := r.client.Counts()
	assert.Equal(t, rounds, after.Requests-before.Requests)
	assert.Equal(t, rounds, after.Inline-before.Inline)
	assert.Less(t, after.Calls[sim.PostReceives]-before.Calls[sim.PostReceives], rounds/8)
}

func TestPublishedBytesArriveWhileNobodyIsInACall(t *testing.T) {
	eachSeed(t, 20, sim.Seeded, func(t *testing.T, r *rig, seed uint64) {
		r.client.Queues, r.server.Queues = tinyQueues, tinyQueues
		client, server := r.streams()
		p := payload(seed, 300)
		for i := range p {
			require.NoError(t, client.publish(p[i:i+1]))
		}
		require.Eventually(t, func() bool { return server.Position(link.Arrived) == 300 }, patience, time.Millisecond)
		require.NoError(t, server.expect(p))
	})
}

// writeToStoppedReader makes many more writes than the reader has receives. The reader
// handles no completion, as if its process were stopped, until resume is called.
func writeToStoppedReader(t *testing.T, r *rig, seed uint64) (client, server *stream, p []byte, resume func()) {
	r.client.Queues, r.server.Queues = tinyQueues, tinyQueues
	client, server = r.streams()
	server.Polling(true)
	piece := 1 + int(seed)%40
	p = payload(seed, piece*(ringbuf.MinReceives+int(seed)%50))
	for rest := p; len(rest) > 0; rest = rest[piece:] {
		require.NoError(t, client.write(rest[:piece]))
	}
	require.Zero(t, server.Position(link.Arrived))
	return client, server, p, func() { server.Polling(false) }
}

// Only the tail word tells of the last writes.
func TestAStoppedReaderGetsAllThatAWriterWhoIsGoneHadConfirmed(t *testing.T) {
	eachSeed(t, 100, strict, func(t *testing.T, r *rig, seed uint64) {
		client, server, p, resume := writeToStoppedReader(t, r, seed)
		client.Stop()
		server.Stop()
		resume()
		require.EqualValues(t, len(p), server.Position(link.Arrived))
		require.NoError(t, server.expect(p))
	})
}

func TestAStoppedReaderCatchesUpAndTheLinkGoesOn(t *testing.T) {
	eachSeed(t, 100, steady, func(t *testing.T, r *rig, seed uint64) {
		client, server, p, resume := writeToStoppedReader(t, r, seed)
		resume()
		require.NoError(t, server.expect(p))
		require.NoError(t, exchange(client, server, seed, 20000))
	})
}

var cuts = []sim.Fault{sim.LoseOutgoing, sim.LoseIncoming, sim.LoseBoth}

func TestLostWriteFailsALinkAfterTheStallTimeout(t *testing.T) {
	pauses := []time.Duration{0, shortStall / 5, 2 * shortStall}
	eachSeed(t, 9, steady, func(t *testing.T, r *rig, seed uint64) {
		r.settings.StallTimeout = shortStall
		client, _ := r.streams()
		require.NoError(t, client.write(payload(1, 10)))
		time.Sleep(pauses[seed/3])
		r.client.Break(cuts[seed%3])
		start := time.Now()
		require.ErrorContains(t, client.write(payload(2, 10)), "acknowledged nothing")
		assert.Greater(t, time.Since(start), shortStall/2)
		assert.InDelta(t, shortStall, client.stalled, float64(shortStall/4))
		assert.EqualValues(t, 10, client.Position(link.Confirmed))
	})
}

// Nothing is in flight when the path is cut, so only a probe can find it.
func TestAWriterThatWaitsForCreditFindsACut(t *testing.T) {
	eachSeed(t, 3, steady, func(t *testing.T, r *rig, seed uint64) {
		r.settings.StallTimeout = shortStall
		client, _ := r.streams()
		require.NoError(t, client.write(payload(1, len(client.Out))))
		time.Sleep(shortStall / 2) // in which the watchdog comes to rest
		r.client.Break(cuts[seed])
		require.ErrorContains(t, client.write(payload(2, 1)), "acknowledged nothing")
	})
}

func TestASlowReaderIsNotAStall(t *testing.T) {
	r := newRig(t, steady(1))
	r.settings.StallTimeout = shortStall
	client, server := r.streams()
	p := payload(1, 5*len(client.Out))
	var writing tasks.Group
	writing.Go(func() { assert.NoError(t, client.writeAll(p)) })
	time.Sleep(3 * shortStall)
	assert.NoError(t, server.expect(p))
	writing.Wait()

	time.Sleep(shortStall)
	quiet := r.client.Counts()
	time.Sleep(2 * shortStall)
	assert.Equal(t, quiet, r.client.Counts(), "an idle link sends nothing")
	assert.NoError(t, client.failure())
}

func TestBrokenLinkFailsAndDeliversOnlyTrueBytes(t *testing.T) {
	leak.Check(t)
	faults := sim.Faults()
	eachSeed(t, 200, sim.Seeded, func(t *testing.T, r *rig, seed uint64) {
		r.settings.StallTimeout = shortStall
		client, server := r.variedStreams(seed)
		r.hosts()[seed/7%2].BreakAfter(int(seed%19), faults[int(seed/4)%len(faults)])
		err := exchange(client, server, seed, min(30*len(client.Out), 300000))
		require.Error(t, err)
		for _, wrong := range []error{errCorrupt, errHang, ringbuf.ErrProtocol} {
			require.NotErrorIs(t, err, wrong)
		}
		client.Stop()
		server.Stop()
		assert.GreaterOrEqual(t, server.Position(link.Arrived), client.Position(link.Confirmed))
		assert.GreaterOrEqual(t, client.Position(link.Arrived), server.Position(link.Confirmed))
	})
}

func TestFailedPostFailsTheLink(t *testing.T) {
	for _, call := range []sim.Call{sim.PostSends, sim.PostReceives} {
		r := newRig(t, sim.Seeded(1))
		client, server := r.streams()
		r.client.FailCall(call, 2, reason.PathFailed)
		require.ErrorIs(t, exchange(client, server, 1, 300000), sim.ErrInjected)
	}
}

func TestBadImmediateBlamesThePeerAndKeepsWhatCameBefore(t *testing.T) {
	eachSeed(t, 20, sim.Seeded, func(t *testing.T, r *rig, seed uint64) {
		client, server := r.streams()
		p := payload(seed, 100)
		require.NoError(t, client.write(p))
		r.client.Forge([]uint32{math.MaxUint32, math.MaxInt32, 4096}[seed%3])
		require.NoError(t, client.publish(p))
		<-server.failed
		require.ErrorIs(t, server.err, ringbuf.ErrProtocol)
		server.Stop()
		require.EqualValues(t, 100, server.Position(link.Arrived))
		require.NoError(t, server.expect(p))
	})
}

func TestStoppedLinkTakesEveryCall(t *testing.T) {
	r := newRig(t, steady(1))
	client, server := r.streams()
	client.Stop()
	assert.Zero(t, r.client.pinned())
	before := r.client.Counts()

	require.NoError(t, client.publish(payload(1, 100)))
	client.ReturnCredit(0)
	client.Polling(true)
	assert.Zero(t, client.Poll(link.Confirmed))
	client.Polling(false)
	client.wakers[link.Credit].Wake()
	client.Sleep(link.Credit, 1, &client.wakers[link.Credit])
	assert.Nil(t, client.OpenCard(nil))
	assert.Equal(t, before, r.client.Counts())
	assert.NoError(t, client.failure(), "Stop is no failure")
	<-server.failed
}

func TestStopRacesWithTraffic(t *testing.T) {
	eachSeed(t, 100, sim.Seeded, func(t *testing.T, r *rig, seed uint64) {
		client, server := r.variedStreams(seed)
		var racing tasks.Group
		racing.Go(func() {
			for i := range 200 {
				client.Publish(ringbuf.Pos(i / 4))
				client.Poll(link.Credit)
			}
		})
		assert.NoError(t, server.await(link.Arrived, 1))
		racing.Go(client.Stop)
		racing.Go(client.Stop)
		racing.Go(server.Stop)
		racing.Wait()
	})
}
