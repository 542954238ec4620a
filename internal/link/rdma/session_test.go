package rdma_test

import (
	"context"
	"fmt"
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

func requireCode(t *testing.T, code reason.Code, err error) {
	t.Helper()
	var why *reason.Error
	require.ErrorAs(t, err, &why)
	require.Equal(t, code, why.Code, "%v", err)
}

func message(n int) wire.Message {
	return wire.Message{Kind: wire.Release, Serial: uint32(n), Position: uint64(n) * 0x9e3779b97f4a7c15}
}

func requireMessages(t *testing.T, s *link.Session, count int) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	defer cancel()
	for i := range count {
		got, err := s.Receive(ctx)
		require.NoError(t, err)
		require.Equal(t, message(i), got)
	}
}

func TestSetUpNeverWaitsForALazyCompletion(t *testing.T) {
	leak.Check(t)
	eachSeed(t, 50, strict, func(_ *testing.T, r *rig, _ uint64) { r.streams() })
}

func TestSentMessagesOutliveTheSender(t *testing.T) {
	eachSeed(t, 16, steady, func(t *testing.T, r *rig, seed uint64) {
		client, server := r.sessions()
		count := 1 + 2*int(seed)
		for i := range count {
			client.Send(message(i))
		}
		client.Close()
		requireMessages(t, server, count)
		for _, s := range []*link.Session{client, server} {
			_, err := s.Receive(t.Context())
			require.Error(t, err)
		}
	})
}

func TestMessagesBeyondTheRingWaitAndKeepTheirOrder(t *testing.T) {
	eachSeed(t, 8, sim.Seeded, func(t *testing.T, r *rig, _ uint64) {
		const count = 500
		client, server := r.sessions()
		for i := range count {
			client.Send(message(i))
		}
		var reading tasks.Group // Receive is what sends the rest
		reading.Go(func() { _, _ = client.Receive(t.Context()) })
		requireMessages(t, server, count)
		server.Close()
		reading.Wait()
	})
}

func TestASessionThatIsNotReadFails(t *testing.T) {
	client, _ := newRig(t, steady(1)).sessions()
	batch := slices.Repeat([]wire.Message{message(1)}, 1000)
	for range link.MaxBacklog/wire.MessageSize/len(batch) + 2 {
		client.Send(batch...)
	}
	_, err := client.Receive(t.Context())
	require.ErrorIs(t, err, link.ErrBacklog)
}

func TestReceiveGoesOnAfterItsContextEnds(t *testing.T) {
	client, server := newRig(t, steady(1)).sessions()
	ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
	defer cancel()
	_, err := server.Receive(ctx)
	require.ErrorIs(t, err, context.DeadlineExceeded)
	client.Send(message(0))
	requireMessages(t, server, 1)
}

func TestIdentityIsSharedByBothEndsOnly(t *testing.T) {
	r := newRig(t, steady(1))
	client, server := r.sessions()
	other, _ := r.sessions()
	assert.Equal(t, client.Identity, server.Identity)
	assert.NotEqual(t, client.Identity, other.Identity)
}

// refuse has the server look at a request and reject it. It returns the dial's error.
func (r *rig) refuse(intro wire.Intro, code reason.Code, look func(link.Request)) error {
	return r.throughDoor(func(ctx context.Context) error {
		_, err := r.client.Dial(ctx, doorAddr, intro, &r.settings)
		return err
	}, func(_ context.Context, request link.Request) error {
		look(request)
		request.Reject(code)
		return nil
	})
}

func TestARequestShowsItsHostAndItsRefusalReachesTheDialer(t *testing.T) {
	r := newRig(t, steady(1))
	requireCode(t, reason.Busy, r.refuse(callIntro, reason.Busy, func(request link.Request) {
		s, other := r.settings, netip.MustParseAddr("172.16.0.1")
		assert.Equal(t, callIntro, request.Intro())
		assert.True(t, request.From(clientAddr, &s))
		assert.False(t, request.From(other, &s))
		assert.False(t, request.From(netip.MustParseAddr("127.0.0.1"), &s))
		s.MapAddress = func(netip.Addr) netip.Addr { return clientAddr }
		assert.True(t, request.From(other, &s))
		assert.Zero(t, r.server.pinned())
	}))
}

func TestAHintRegistersNoMemory(t *testing.T) {
	r := newRig(t, steady(1))
	requireCode(t, reason.NotSeen, r.refuse(wire.Intro{Kind: wire.Hint, Call: 1}, reason.NotSeen, func(link.Request) {}))
	for _, h := range r.hosts() {
		assert.Zero(t, h.Counts().Calls[sim.Register])
	}
}

func TestALinkThatWasNotOfferedIsRefused(t *testing.T) {
	r := newRig(t, steady(1))
	client, _ := r.sessions()
	before := r.server.Counts()
	requireCode(t, reason.SetupFailed, r.throughDoor(func(ctx context.Context) error {
		_, err := client.JoinLink(ctx, newStream().spec(r.ring), wire.NewToken(), serverAddr.Port())
		return err
	}, nil))
	assert.Equal(t, before.Calls[sim.Create], r.server.Counts().Calls[sim.Create])
}

func TestOnAPathWithASmallMTUALinkFailsAndItsSessionLasts(t *testing.T) {
	c := steady(1)
	c.MTU = 4096
	r := newRig(t, c)
	r.ring, r.settings.StallTimeout = ringbuf.MinSize, shortStall
	r.net.SetPathMTU(1024)
	client, server := r.sessions()
	a, b, err := r.join(client, server)
	requireCode(t, reason.SetupFailed, err)
	assert.ErrorContains(t, err, "sending 4096 bytes each way: the peer's device did not acknowledge")
	assert.Nil(t, a.Link)
	assert.Nil(t, b.Link)
	server.Send(message(0))
	requireMessages(t, client, 1)
}

func TestEveryBudgetEndsInALinkOrInMemlock(t *testing.T) {
	for side := range 2 {
		for limit, linked := settings.Size(0), false; !linked; limit += 4 * settings.KiB {
			require.Less(t, limit, settings.MiB)
			r := newRig(t, steady(uint64(limit)))
			r.hosts()[side].Budget.SetLimit(limit)
			_, _, err := r.setUp()
			linked = err == nil
			require.Equal(t, limit >= rdma.SessionCost()+rdma.LinkCost(r.ring), linked)
			if !linked {
				assert.ErrorContains(t, err, string(reason.Memlock))
			}
		}
	}
}

// eachCall runs a test for each call that a set-up makes on either host. The
// test plants a trigger there, and tries the set-up.
func eachCall(t *testing.T, test func(t *testing.T, r *rig, h *host, call sim.Call, nth int)) {
	first := newRig(t, steady(0))
	first.streams()
	var running tasks.Group
	defer running.Wait()
	for side, name := range []string{"client", "server"} {
		for call := range sim.CallKinds {
			for nth := range first.hosts()[side].Counts().Calls[call] {
				running.Go(func() {
					t.Run(fmt.Sprint(name, " ", call, " ", nth+1), func(t *testing.T) {
						r := newRig(t, sim.Seeded(uint64(nth)<<8|uint64(call)<<1|uint64(side)))
						test(t, r, r.hosts()[side], call, nth+1)
					})
				})
			}
		}
	}
}

func TestFailedCallEndsOneSetUp(t *testing.T) {
	leak.Check(t)
	eachCall(t, func(t *testing.T, r *rig, h *host, call sim.Call, nth int) {
		h.FailCall(call, nth, reason.Permission)
		_, _, err := r.setUp()
		if h.Disarm() == 0 { // the last Accept may come after the door has closed
			require.NotErrorIs(t, err, context.DeadlineExceeded, "neither end is left waiting")
			require.ErrorIs(t, err, sim.ErrInjected)
		} else {
			require.Equal(t, sim.Accept, call)
		}
		client, server := r.streams()
		require.NoError(t, exchange(client, server, 1, 100))
	})
}

func TestBreakAtAnyCallEndsOneSetUp(t *testing.T) {
	leak.Check(t)
	for _, fault := range sim.Faults() {
		t.Run(fault.String(), func(t *testing.T) {
			eachCall(t, func(t *testing.T, r *rig, h *host, call sim.Call, nth int) {
				r.settings.SetupTimeout, r.settings.StallTimeout = shortStall, shortStall
				h.BreakAtCall(call, nth, fault)
				if client, server, err := r.setUp(); err == nil {
					err = exchange(client, server, 1, 10000)
					require.NotErrorIs(t, err, errCorrupt)
					require.NotErrorIs(t, err, errHang)
				}
				h.Disarm()
				h.Restore()
				r.settings.SetupTimeout, r.settings.StallTimeout = patience, time.Hour
				client, server := r.streams()
				require.NoError(t, exchange(client, server, 1, 100))
			})
		})
	}
}
