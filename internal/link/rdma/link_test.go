package rdma_test

import (
	"math"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/ringbuf"
)

// variedStreams returns streams whose rings, queues and ways of waiting depend
// on the seed.
func (r *rig) variedStreams(seed uint64) (client, server *stream) {
	r.settings.RingSize = settings.MinRingSize << (seed % 11)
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
	for seed := range uint64(88) {
		onRig(t, steady(seed), func(t *testing.T, r *rig) {
			client, server := r.variedStreams(seed)
			start := time.Now()
			require.NoError(t, exchange(client, server, seed, min(20*len(client.out), 100000)))
			assert.Zero(t, time.Since(start))
		})
	}
}

func TestLargeWritesAreCut(t *testing.T) {
	onRig(t, sim.Seeded(1), func(t *testing.T, r *rig) {
		r.settings.RingSize = settings.MiB
		client, server := r.streams()
		p := payload(1, 1<<20)
		require.NoError(t, client.write(p))
		require.NoError(t, server.expect(p))
	})
}

func TestPingPongTakesOneInlineRequestPerMessage(t *testing.T) {
	const rounds, size = 500, 32
	c := steady(1)
	c.Inline = size
	onRig(t, c, func(t *testing.T, r *rig) {
		client, server := r.streams()
		before, start := r.client.Counts(), time.Now()
		for i := range uint64(rounds) {
			p := payload(i, size)
			require.NoError(t, client.write(p))
			require.NoError(t, server.expect(p))
			require.NoError(t, server.write(p))
			require.NoError(t, client.expect(p))
		}
		after := r.client.Counts()
		assert.Zero(t, time.Since(start))
		assert.Equal(t, rounds, after.Requests-before.Requests)
		assert.Equal(t, rounds, after.Inline-before.Inline)
		assert.Less(t, after.Signalled-before.Signalled, rounds/16)
		assert.Less(t, after.Calls[sim.PostReceives]-before.Calls[sim.PostReceives], rounds/8)
	})
}

func TestWritesArriveWhileNobodyIsInACall(t *testing.T) {
	for seed := range uint64(20) {
		onRig(t, sim.Seeded(seed), func(t *testing.T, r *rig) {
			r.client.Queues, r.server.Queues = tinyQueues, tinyQueues
			client, server := r.streams()
			p := payload(seed, 300)
			for i := range p {
				require.NoError(t, client.write(p[i:i+1]))
				synctest.Wait()
			}
			time.Sleep(20 * sim.Laziness)
			require.Equal(t, ringbuf.At(300), server.Mark(fabric.Reading))
			require.NoError(t, server.expect(p))
		})
	}
}

// The server handles no completion until the client has gone, and tiny queues
// leave the client short of receives.
func TestFlushedBytesSurviveStop(t *testing.T) {
	for seed := range uint64(200) {
		onRig(t, steady(seed), func(t *testing.T, r *rig) {
			r.client.Queues, r.server.Queues = tinyQueues, tinyQueues
			client, server := r.streams()
			server.Polling(true)
			defer server.Polling(false)
			p := payload(seed, 1+int(seed)*20)
			require.NoError(t, client.writeAll(p))
			start := time.Now()
			delivery := client.Flush(time.Second)
			client.Stop()
			server.Stop()
			assert.Zero(t, time.Since(start))
			require.NotEqual(t, fabric.Unconfirmed, delivery)
			mark := server.Mark(fabric.Reading)
			require.EqualValues(t, len(p), mark.Pos())
			require.True(t, mark.Ended() || delivery == fabric.DataDelivered)
			require.NoError(t, server.expect(p))
		})
	}
}

func TestFlushConfirmsAStreamThatGoesOn(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		client, _ := r.streams()
		require.NoError(t, client.write(payload(1, 10)))
		assert.Equal(t, fabric.DataDelivered, client.Flush(sim.Laziness))
	})
}

func TestFlushGivesUpOnASilentPeer(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		client, _ := r.streams()
		r.client.Break(sim.LoseBoth)
		require.NoError(t, client.writeAll(payload(1, 10)))
		start := time.Now()
		assert.Equal(t, fabric.Unconfirmed, client.Flush(50*time.Millisecond))
		assert.Equal(t, 50*time.Millisecond, time.Since(start))
	})
}

func TestLostWriteFailsAnIdleLinkWithinTheStallTimeout(t *testing.T) {
	for _, fault := range []sim.Fault{sim.LoseOutgoing, sim.LoseIncoming, sim.LoseBoth} {
		for _, after := range []time.Duration{0, 10 * time.Millisecond, 150 * time.Millisecond, time.Minute} {
			onRig(t, steady(1), func(t *testing.T, r *rig) {
				client, _ := r.streams()
				require.NoError(t, client.write(payload(1, 10)))
				time.Sleep(after)
				r.client.Break(fault)
				require.NoError(t, client.write(payload(2, 10)))
				start := time.Now()
				<-client.failed
				assert.LessOrEqual(t, time.Since(start), r.settings.StallTimeout, "%v after %v", fault, after)
				assert.Greater(t, time.Since(start), r.settings.StallTimeout/2, "%v after %v", fault, after)
				assert.InDelta(t, time.Since(start), client.stalled, float64(r.settings.StallTimeout/4))
			})
		}
	}
}

func TestStoppedReaderIsNotAStall(t *testing.T) {
	onRig(t, sim.Seeded(1), func(t *testing.T, r *rig) {
		client, server := r.streams()
		p := payload(1, 5*len(client.out))
		var writing tasks.Group
		writing.Go(func() { assert.NoError(t, client.writeAll(p)) })
		time.Sleep(time.Minute)
		quiet := r.client.Counts()
		time.Sleep(time.Hour)
		assert.Equal(t, quiet, r.client.Counts(), "an idle link sends nothing")
		assert.NoError(t, server.expectAll(p))
		writing.Wait()
	})
}

func TestBrokenLinkFailsAndDeliversOnlyTrueBytes(t *testing.T) {
	leak.Check(t)
	faults := sim.Faults()
	for seed := range uint64(300) {
		onRig(t, sim.Seeded(seed), func(t *testing.T, r *rig) {
			client, server := r.variedStreams(seed)
			r.hosts()[seed/7%2].BreakAfter(int(seed%19), faults[int(seed/4)%len(faults)])
			start := time.Now()
			err := exchange(client, server, seed, min(30*len(client.out), 300000))
			require.Error(t, err)
			require.NotErrorIs(t, err, errCorrupt)
			require.NotErrorIs(t, err, ringbuf.ErrProtocol)
			assert.Less(t, time.Since(start), r.settings.StallTimeout+100*time.Millisecond)
		})
	}
}

func TestFailedPostFailsTheLink(t *testing.T) {
	for _, call := range []sim.Call{sim.PostSends, sim.PostReceives} {
		onRig(t, sim.Seeded(1), func(t *testing.T, r *rig) {
			client, server := r.streams()
			r.client.FailCall(call, 2, reason.PathFailed)
			require.ErrorIs(t, exchange(client, server, 1, 300000), sim.ErrInjected)
		})
	}
}

func TestBadImmediateBlamesThePeerAndKeepsWhatCameBefore(t *testing.T) {
	for seed := range uint64(20) {
		onRig(t, sim.Seeded(seed), func(t *testing.T, r *rig) {
			client, server := r.streams()
			p := payload(seed, 100)
			require.NoError(t, client.write(p))
			r.client.Forge([]uint32{math.MaxUint32, math.MaxInt32, 4096}[seed%3])
			require.NoError(t, client.write(p))
			<-server.failed
			require.ErrorIs(t, server.err, ringbuf.ErrProtocol)
			server.Stop()
			require.Equal(t, ringbuf.At(100), server.Mark(fabric.Reading))
			require.NoError(t, server.expect(p))
		})
	}
}

func TestImmediateDuringSetUpIsRefused(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		_, server := r.sessions()
		r.client.Forge(1)
		require.ErrorIs(t, follow(t.Context(), server, receive), ringbuf.ErrProtocol)
	})
}

func TestStoppedLinkTakesEveryCall(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		client, server := r.streams()
		client.Stop()
		used, _ := r.client.Budget.Usage()
		assert.Zero(t, used)
		before := r.client.Counts()

		require.NoError(t, client.writeAll(payload(1, 100)))
		client.Release(0)
		client.Polling(true)
		client.Poll(fabric.Reading)
		client.Polling(false)
		client.Wake(fabric.Reading)
		client.Park(fabric.Reading, ringbuf.At(1))
		client.Trim()
		assert.Equal(t, fabric.Unconfirmed, client.Flush(time.Hour))
		assert.Equal(t, "sim0", client.Traits().Device)
		assert.Equal(t, before, r.client.Counts())
		assert.NoError(t, client.failure(), "Stop is no failure")
		<-server.failed
	})
}

func TestStopRacesWithTraffic(t *testing.T) {
	for seed := range uint64(100) {
		onRig(t, sim.Seeded(seed), func(t *testing.T, r *rig) {
			client, server := r.variedStreams(seed)
			var racing tasks.Group
			racing.Go(func() {
				for i := range 200 {
					client.Publish(ringbuf.At(ringbuf.Pos(i / 4)))
					client.Poll(fabric.Writing)
				}
			})
			assert.NoError(t, server.await(fabric.Reading, ringbuf.At(1)))
			racing.Go(client.Stop)
			racing.Go(client.Stop)
			racing.Go(server.Stop)
			racing.Wait()
		})
	}
}
