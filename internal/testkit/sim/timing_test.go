package sim_test

import (
	"bytes"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
)

// sometimes requires that a schedule has its outcome for at least one seed.
func sometimes(t *testing.T, schedule func(t *testing.T, r *rig) bool) {
	happened := false
	for seed := uint64(0); seed < 1000 && !happened; seed++ {
		onRig(t, seed, func(t *testing.T, r *rig) { happened = schedule(t, r) })
	}
	require.True(t, happened)
}

func TestRequestsArriveWholeAndInOrder(t *testing.T) {
	leak.Check(t)
	for seed := range uint64(50) {
		onRig(t, seed, func(t *testing.T, r *rig) {
			a, b := r.connect()
			require.NoError(t, b.PostReceives(2, b.out[:200], b.outKeys.Local))
			scramble(a.out, 2)
			message := rc.Send{Op: rc.OpSend, Data: a.out[:70], Key: a.outKeys.Local}
			require.NoError(t, a.post(a.write(len(a.out)), notify(7), message))
			a.net.Settle()
			assert.Equal(t, a.out, b.in)
			assert.Equal(t, a.out[:70], b.out[100:170])
			assert.Equal(t, []rc.Completion{{Event: rc.Immediate, Immediate: 7}, {Event: rc.Message, Length: 70}}, b.completed())
			assert.Equal(t, []rc.Completion{{Event: rc.Sent, ID: 7}}, a.completed())
		})
	}
}

func TestOnlyInlineDataIsReadWhenPosted(t *testing.T) {
	if runtime.GOOS == "windows" {
		t.Skip("pages come from the Go heap here, where the race detector would object")
	}
	overwritten := func(t *testing.T, r *rig, inlined bool) bool {
		a, b := r.connect()
		s := a.write(inline)
		s.Inline = inlined
		posted := slices.Clone(s.Data)
		require.NoError(t, a.post(s))
		scramble(s.Data, 2)
		a.net.Settle()
		return !bytes.Equal(posted, b.in[:inline])
	}
	sometimes(t, func(t *testing.T, r *rig) bool {
		require.False(t, overwritten(t, r, true))
		return overwritten(t, r, false)
	})
}

func TestAnswerCanOvertakeTheSendCompletion(t *testing.T) {
	sometimes(t, func(t *testing.T, r *rig) bool {
		a, b := r.ready()
		require.NoError(t, a.post(notify(1)))
		for len(b.completed()) == 0 {
			runtime.Gosched()
			b.Poll()
		}
		require.NoError(t, b.post(notify(2)))
		a.net.Settle()
		return a.completed()[0].Event == rc.Immediate
	})
}

func TestDisconnectOvertakesCompletionsAndDestroyHandsThemOver(t *testing.T) {
	onLazyRig(t, 1, time.Hour, func(t *testing.T, r *rig) {
		a, b := r.ready()
		require.NoError(t, a.post(notify(1)))
		a.net.Settle()
		a.destroy()
		a.net.Settle()
		require.Error(t, b.failure())
		require.Empty(t, b.completed())
		b.destroy()
		require.Len(t, b.completed(), 1)
	})
}

func TestDestroyCanCutAWriteShort(t *testing.T) {
	sometimes(t, func(t *testing.T, r *rig) bool {
		a, b := r.ready()
		require.NoError(t, a.post(a.write(len(a.out)), notify(1)))
		for range 4 {
			runtime.Gosched()
		}
		a.destroy()
		a.net.Settle()
		cut := bytes.Equal(a.out[:mtu], b.in[:mtu]) && !bytes.Equal(a.out, b.in)
		require.False(t, cut && len(b.completed()) > 0, "an immediate came without its data")
		return cut
	})
}

func TestCompletionsComeNoSoonerThanPromised(t *testing.T) {
	const laziness = 20 * time.Millisecond
	onLazyRig(t, 1, laziness, func(t *testing.T, r *rig) {
		a, b := r.ready()
		posted := time.Now()
		require.NoError(t, a.post(notify(1)))
		require.Eventually(t, func() bool { return len(b.completed()) == 1 }, time.Minute, time.Millisecond)
		assert.GreaterOrEqual(t, time.Since(posted), laziness)
	})
	onLazyRig(t, 1, time.Hour, func(t *testing.T, r *rig) {
		a, b := r.ready()
		handled := func() int {
			r.net.Settle()
			return len(b.completed())
		}
		require.NoError(t, a.post(notify(1)))
		assert.Equal(t, 0, handled())
		b.Waiting(true)
		defer b.Waiting(false)
		assert.Equal(t, 1, handled())

		b.Polling(true)
		require.NoError(t, a.post(notify(2)))
		assert.Equal(t, 1, handled())
		b.Poll()
		assert.Equal(t, 2, handled())
		require.NoError(t, a.post(notify(3)))
		assert.Equal(t, 2, handled())
		b.Polling(false)
		assert.Equal(t, 3, handled())
	})
}

func TestSeedsShapeTheDevices(t *testing.T) {
	inlines, mtus := map[int]bool{}, map[int]bool{}
	for seed := range uint64(100) {
		c := sim.Seeded(seed)
		inlines[c.Inline], mtus[c.MTU] = true, true
	}
	assert.True(t, inlines[0] && inlines[48] && mtus[256] && mtus[4096])
}
