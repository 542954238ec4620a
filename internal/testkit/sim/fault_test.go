package sim_test

import (
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/testkit/sim"
)

func TestEachFaultHasItsSymptoms(t *testing.T) {
	type symptoms struct{ hears, peerHears, fails, peerFails bool }
	for fault, want := range map[sim.Fault]symptoms{
		sim.CompletionError: {fails: true},
		sim.LoseOutgoing:    {hears: true},
		sim.LoseIncoming:    {peerHears: true},
		sim.LoseBoth:        {},
		sim.Disconnect:      {fails: true, peerFails: true},
	} {
		t.Run(fault.String(), func(t *testing.T) {
			t.Parallel()
			onRig(t, 1, func(t *testing.T, r *rig) {
				a, b := r.ready()
				r.client.Break(fault)
				require.NoError(t, a.post(notify(1)))
				require.NoError(t, b.post(notify(2)))
				a.net.Settle()
				assert.Equal(t, want, symptoms{len(a.completed()) > 0, len(b.completed()) > 0, a.failure() != nil, b.failure() != nil})

				for _, e := range []*end{a, b} {
					assert.Eventually(t, func() bool { return e.failure() != nil }, time.Minute, 10*time.Millisecond, "it gives up")
					for _, c := range e.completed() {
						assert.NotEqual(t, rc.Sent, c.Event)
					}
				}
			})
		})
	}
}

func TestBreakAfterCountsWorkRequests(t *testing.T) {
	onRig(t, 1, func(t *testing.T, r *rig) {
		a, b := r.ready()
		require.NoError(t, a.post(notify(1)))
		r.client.BreakAfter(2, sim.CompletionError)
		r.client.BreakAfter(100, sim.Removal)
		require.NoError(t, a.post(notify(2), notify(3), notify(4)))
		a.net.Settle()
		assert.Len(t, b.completed(), 3)
		assert.ErrorIs(t, a.failure(), sim.ErrInjected)
		assert.Equal(t, 1, r.client.Disarm())
	})
}

func TestFailCallFailsOneCallOnOneDevice(t *testing.T) {
	onRig(t, 1, func(t *testing.T, r *rig) {
		a, b := r.connect()
		r.server.FailCall(sim.PostReceives, 2, reason.Memlock)
		assert.NoError(t, b.PostReceives(1, nil, 0))
		assert.NoError(t, a.PostReceives(1, nil, 0))
		requireCode(t, reason.Memlock, b.PostReceives(1, nil, 0))
		assert.NoError(t, b.PostReceives(depth-1, nil, 0))
	})
}

func TestRemovedDeviceLosesEverythingAndCanReturn(t *testing.T) {
	onRig(t, 1, func(t *testing.T, r *rig) {
		a, b := r.connect()
		l := r.listen(serverAddr, false)
		r.server.Break(sim.Removal)
		_, err := l.Accept()
		requireCode(t, reason.NoDevice, err)
		_, err = r.server.Listen(serverAddr, false, options)
		requireCode(t, reason.NoDevice, err)
		a.net.Settle()
		requireCode(t, reason.NoDevice, b.failure())

		r.server.Restore()
		_, err = b.Register(b.in, rc.LocalAccess)
		requireCode(t, reason.NoDevice, err)
		r.connect()
	})
}

func TestSmallPathMTULosesFullPackets(t *testing.T) {
	onRig(t, 1, func(t *testing.T, r *rig) {
		a, b := r.ready()
		r.net.SetPathMTU(mtu / 2)
		require.NoError(t, a.post(a.write(mtu/2), notify(1), a.write(mtu/2+1), notify(2)))
		a.net.Settle()
		assert.Equal(t, []rc.Completion{{Event: rc.Immediate, Immediate: 1}}, b.completed())
		assert.NoError(t, a.failure())
	})
}

func TestForgedImmediatesAreNoViolation(t *testing.T) {
	onRig(t, 1, func(t *testing.T, r *rig) {
		a, b := r.ready()
		r.client.Forge(0xdeadbeef)
		require.NoError(t, a.post(notify(1), notify(2), notify(3), notify(4)))
		a.net.Settle()
		assert.Equal(t, rc.Completion{Event: rc.Immediate, Immediate: 0xdeadbeef}, b.completed()[0])
		assert.Error(t, a.failure(), "the last request found no receive")
	})
}

func TestMutedHostNeverAnswers(t *testing.T) {
	onRig(t, 1, func(_ *testing.T, r *rig) {
		r.net.Mute(serverAddr.Addr(), true)
		r.requireAnswer(reason.NoAnswer, serverAddr)
		r.net.Mute(serverAddr.Addr(), false)
		r.requireAnswer(reason.PlainPeer, serverAddr)
	})
}

func TestListenersCoverAddressesAsSocketsDo(t *testing.T) {
	for _, c := range []struct {
		bound, asked    string
		v6Only, covered bool
	}{
		{"10.0.0.2:1", "10.0.0.2:1", false, true},
		{"10.0.0.2:1", "10.0.0.2:2", false, false},
		{"10.0.0.2:1", "10.0.0.3:1", false, false},
		{"0.0.0.0:1", "10.0.0.2:1", false, true},
		{"0.0.0.0:1", "[fd00::1]:1", false, false},
		{"[::]:1", "10.0.0.2:1", false, true},
		{"[::]:1", "10.0.0.2:1", true, false},
		{"[::]:1", "[fd00::1]:1", true, true},
	} {
		onRig(t, 1, func(t *testing.T, r *rig) {
			r.listen(netip.MustParseAddrPort(c.bound), c.v6Only)
			asked := netip.MustParseAddrPort(c.asked)
			if !c.covered {
				r.requireAnswer(reason.PlainPeer, asked)
				r.listen(asked, false)
				return
			}
			r.requireAnswer(reason.NoAnswer, asked) // nobody accepts
			_, err := r.server.Listen(asked, false, options)
			assert.ErrorIs(t, err, syscall.EADDRINUSE, "%+v", c)
		})
	}
}
