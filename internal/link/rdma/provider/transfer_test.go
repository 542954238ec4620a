package provider

import (
	"context"
	"math/rand/v2"
	"net/netip"
	"runtime"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestRDMAEchoesBetweenHosts(t *testing.T) {
	p, _ := newProvider(t)
	_, peer := lab.RDMAHosts(t)
	startServer(t, peer, netip.IPv6Unspecified(), lab.Options{})
	for _, addr := range []netip.Addr{peer.Addr(), peer.Addr6()} {
		if !addr.IsValid() {
			continue
		}
		e, err := dial(p, at(addr), rc.Options{TypeOfService: 104, AckTimeout: 100 * time.Millisecond})
		require.NoError(t, err)
		t.Cleanup(e.close)
		assert.NotEmpty(t, e.Device())
		assert.Contains(t, []int{256, 512, 1024, 2048, 4096}, e.limits.MTU)
		sizes := []int{0, 1, e.limits.Inline, e.limits.Inline + 1, e.limits.MTU, e.limits.MTU + 1, bufferSize}
		r := rand.New(rand.NewPCG(1, 2))
		for range 2 * depth.Send {
			sizes = append(sizes, r.IntN(1<<r.IntN(16)))
		}
		for i, size := range sizes {
			require.NoError(t, e.roundTrip(payload{Seed: uint64(i) * 509, Size: size}))
		}
	}
}

func TestRDMAPostsABatchWithOneCall(t *testing.T) {
	p, addr := newProvider(t)
	client, server := connect(t, p, listen(t, p, at(addr), false, rc.Options{}), at(addr))
	const pieces, size = 3 * usualBatch, 1000
	want := payload{Seed: 7, Size: pieces * size}.Bytes()
	copy(client.out, want)
	sends := make([]rc.Send, pieces)
	for i := range sends {
		sends[i] = client.write(client.out[i*size : (i+1)*size])
		sends[i].Remote += rc.RemoteAddr(i * size)
		sends[i].ID, sends[i].Immediate = rc.SendID(0xff00+i), 0x01020304
		if i < pieces-1 {
			sends[i].Op, sends[i].Signal = rc.OpWrite, false
		}
	}
	before := p.Counts()
	require.NoError(t, client.PostSends(sends))
	c, err := client.next()
	require.NoError(t, err)
	assert.Equal(t, rc.Completion{Event: rc.Sent, ID: 0xff00 + pieces - 1}, c)
	c, err = server.next()
	require.NoError(t, err)
	assert.Equal(t, rc.Completion{Event: rc.Immediate, Immediate: 0x01020304}, c)
	assert.Equal(t, want, server.in[:len(want)])

	client.close()
	server.close()
	after := p.Counts()
	assert.EqualValues(t, pieces, after.WorkRequests-before.WorkRequests)
	assert.GreaterOrEqual(t, after.Completions-before.Completions, uint64(2))
	assert.Greater(t, after.NativeCalls, before.NativeCalls)
}

func TestRDMAQueuesAreSharedAndAccounted(t *testing.T) {
	p, addr := newProvider(t)
	startEcho(t, listen(t, p, at(addr), false, rc.Options{}))
	ends := make([]*end, 16)
	var g errgroup.Group
	for i := range ends {
		g.Go(func() (err error) {
			if ends[i], err = dial(p, at(addr), rc.Options{}); err != nil {
				return err
			}
			t.Cleanup(ends[i].close)
			for round := 0; round < 5 && err == nil; round++ {
				err = ends[i].roundTrip(payload{Seed: uint64(i<<8 | round), Size: 100 * (i + round)})
			}
			return err
		})
	}
	require.NoError(t, g.Wait())

	d := ends[0].QueuePair.(*queuePair).device
	d.mu.Lock()
	defer d.mu.Unlock()
	assert.Len(t, d.queues, 3, "32 queue pairs fill queues for 7, 15 and 31")
	var entries, reserved int
	for _, q := range d.queues {
		assert.LessOrEqual(t, q.reserved, q.native.Entries())
		entries, reserved = entries+q.native.Entries(), reserved+q.reserved
	}
	assert.Equal(t, 2*len(ends)*(depth.Send+depth.Receive), reserved)
	used, _ := p.budget.Usage()
	assert.GreaterOrEqual(t, used, settings.Size(entries*entrySize))
}

func TestRDMADestroyDeliversWhatCameBefore(t *testing.T) {
	p, addr := newProvider(t)
	client, server := connect(t, p, listen(t, p, at(addr), false, rc.Options{}), at(addr))
	q := server.QueuePair.(*queuePair).queue
	// With the reaper gone, only Destroy can deliver.
	require.NoError(t, q.channel.Close())
	const count = pollBatch + 9
	sends := make([]rc.Send, count)
	for i := range sends {
		sends[i] = client.write(client.out[:i+1])
	}
	copy(client.out, payload{Seed: 3, Size: count}.Bytes())
	require.NoError(t, client.PostSends(sends))
	time.Sleep(time.Second)
	server.close()
	require.Len(t, server.completions, count)
	for i := range uint32(count) {
		require.Equal(t, rc.Completion{Event: rc.Immediate, Immediate: i + 1}, <-server.completions)
	}
	assert.Empty(t, server.failure, "flushed requests are no failure")
	requireCode(t, reason.PathFailed, <-client.failure)

	server.Polling(true)
	server.Poll()
	server.Waiting(true)
	server.Polling(false)
	server.Waiting(false)
}

func TestRDMAKeysWorkOnTheirOwnConnectionOnly(t *testing.T) {
	p, addr := newProvider(t)
	l := listen(t, p, at(addr), false, rc.Options{})
	client, _ := connect(t, p, l, at(addr))
	other, victim := connect(t, p, l, at(addr))
	client.peer = other.peer
	requireCode(t, reason.PathFailed, client.roundTrip(payload{Seed: 4, Size: 500}))
	assert.Equal(t, make([]byte, 500), victim.in[:500])

	require.NoError(t, other.PostSends([]rc.Send{other.write(nil)}))
	c, err := victim.next()
	require.NoError(t, err, "a neighbour on the completion queue is not harmed")
	assert.Equal(t, rc.Immediate, c.Event)
}

// The counts that it logs are the measure of the data path's cost.
func TestRDMANativeCallsForEachMessage(t *testing.T) {
	p, _ := newProvider(t)
	_, peer := lab.RDMAHosts(t)
	startServer(t, peer, peer.Addr(), lab.Options{})
	e, err := dial(p, at(peer.Addr()), rc.Options{})
	require.NoError(t, err)
	defer e.close()
	const rounds = 500
	before := p.Counts()
	for seed := range uint64(rounds) {
		require.NoError(t, e.roundTrip(payload{Seed: seed, Size: 64}))
	}
	after := p.Counts()
	calls, wakeUps := float64(after.NativeCalls-before.NativeCalls)/rounds, float64(after.WakeUps-before.WakeUps)/rounds
	t.Logf("%.2f native calls and %.2f wake-ups for each echo", calls, wakeUps)
	// Two posts, and for each of two completions a notification, an arming and a poll.
	assert.LessOrEqual(t, calls, 8.1)
	assert.EqualValues(t, 2*rounds, after.WorkRequests-before.WorkRequests)
}

// counter is a handler that does not allocate.
type counter struct{ completions atomic.Int64 }

func (c *counter) Complete(batch []rc.Completion) { c.completions.Add(int64(len(batch))) }
func (c *counter) Fail(error)                     {}

// countCompletions sends the completions of ends to one counter from now on.
func countCompletions(ends ...*end) *counter {
	c := new(counter)
	for _, e := range ends {
		qp := e.QueuePair.(*queuePair)
		qp.queue.mu.Lock()
		qp.queue.occupant(qp.seat).handler = c
		qp.queue.mu.Unlock()
	}
	return c
}

func TestRDMAPostingAndPollingDoNotAllocate(t *testing.T) {
	p, addr := newProvider(t)
	client, server := connect(t, p, listen(t, p, at(addr), false, rc.Options{}), at(addr))
	c := countCompletions(client, server)
	sends := []rc.Send{client.write(client.out[:40])}
	for name, polling := range map[string]bool{"polling": true, "waiting": false} {
		bracket := client.Waiting
		if polling {
			bracket = client.Polling
		}
		var err error
		allocations := testing.AllocsPerRun(200, func() {
			want, deadline := c.completions.Load()+2, time.Now().Add(patience)
			if err == nil {
				err = client.PostSends(sends)
			}
			bracket(true)
			for ; err == nil && c.completions.Load() < want; runtime.Gosched() {
				if polling {
					client.Poll()
				}
				if time.Now().After(deadline) {
					err = context.DeadlineExceeded
				}
			}
			bracket(false)
			if err == nil {
				err = server.PostReceives(1, nil, 0)
			}
		})
		require.NoError(t, err, name)
		if !raceDetector() {
			assert.Zero(t, allocations, name)
		}
	}
}

// raceDetector reports whether pools drop what they are given, at random.
func raceDetector() bool {
	info, _ := debug.ReadBuildInfo()
	return info != nil && slices.Contains(info.Settings, debug.BuildSetting{Key: "-race", Value: "true"})
}

func TestRDMAReaperTakesOverFromPollers(t *testing.T) {
	p, addr := newProvider(t)
	client, server := connect(t, p, listen(t, p, at(addr), false, rc.Options{}), at(addr))
	w := &client.QueuePair.(*queuePair).queue.watch
	exchange := func() {
		require.NoError(t, client.PostSends([]rc.Send{client.write(nil)}))
		for _, e := range []*end{client, server} {
			select {
			case <-e.completions:
			case <-time.After(patience):
				require.FailNow(t, "nobody handled the completion")
			}
		}
	}
	disarmed := func() bool { return !w.armed.Load() }

	client.Polling(true)
	exchange()
	require.Eventually(t, disarmed, patience, time.Millisecond, "a poller needs no interrupts")
	server.Waiting(true)
	exchange()
	assert.True(t, disarmed(), "the poller serves the waiter")
	client.Polling(false)
	assert.True(t, w.armed.Load(), "the last poller arms the queue for a waiter")
	exchange()
	server.Waiting(false)

	time.Sleep(200 * time.Millisecond)
	idle := p.Counts()
	time.Sleep(200 * time.Millisecond)
	assert.Equal(t, idle, p.Counts(), "an idle queue costs nothing")
	exchange()
	assert.Greater(t, p.Counts().WakeUps, idle.WakeUps)
}
