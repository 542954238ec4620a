package rdma_test

import (
	"context"
	"fmt"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/ringbuf"
)

func requireCode(t *testing.T, code reason.Code, err error) {
	t.Helper()
	var why *reason.Error
	require.ErrorAs(t, err, &why)
	require.Equal(t, code, why.Code, "%v", err)
}

func message(seed int) *fabric.Message {
	return (*fabric.Message)(payload(uint64(seed), fabric.MessageSize))
}

func TestSetUpNeverWaitsForALazyCompletion(t *testing.T) {
	leak.Check(t)
	for seed := range uint64(50) {
		onRig(t, steady(seed), func(t *testing.T, r *rig) {
			start := time.Now()
			r.streams()
			assert.Zero(t, time.Since(start))
		})
	}
}

func TestSentMessagesOutliveTheSender(t *testing.T) {
	for seed := range uint64(50) {
		onRig(t, sim.Seeded(seed), func(t *testing.T, r *rig) {
			client, server := r.sessions()
			for i := range fabric.MaxMessages {
				require.NoError(t, client.Send(t.Context(), message(i)))
			}
			require.Error(t, client.Send(t.Context(), message(0)), "one too many")
			client.Close()
			var got fabric.Message
			for i := range fabric.MaxMessages {
				require.NoError(t, server.Receive(t.Context(), &got))
				require.Equal(t, *message(i), got)
			}
			require.Error(t, server.Receive(t.Context(), &got))
			require.Error(t, server.Send(t.Context(), &got))
			require.Error(t, server.Reserve(ringbuf.MinSize))
		})
	}
}

func TestReceiveGoesOnAfterItsContextEnds(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		client, server := r.sessions()
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		var got fabric.Message
		require.ErrorIs(t, server.Receive(ctx, &got), context.DeadlineExceeded)
		require.NoError(t, client.Send(t.Context(), message(1)))
		require.NoError(t, server.Receive(t.Context(), &got))
		assert.Equal(t, *message(1), got)
	})
}

func TestIdentityIsSharedByBothEndsOnly(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		client, server := r.sessions()
		other, _ := r.sessions()
		assert.Equal(t, client.Identity(), server.Identity())
		assert.NotEqual(t, client.Identity(), other.Identity())
	})
}

func TestVouchChecksTheAnnouncedAddress(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		_, server := r.sessions()
		from := func(addr string) fabric.Ends {
			return fabric.Ends{Local: serverAddr, Remote: netip.AddrPortFrom(netip.MustParseAddr(addr), 40000)}
		}
		assert.NoError(t, server.Vouch(from(clientAddr.String())))
		requireCode(t, reason.Untrusted, server.Vouch(from("172.16.0.1")))
		requireCode(t, reason.Untrusted, server.Vouch(from("127.0.0.1")))
		r.settings.MapAddress = func(netip.Addr) netip.Addr { return clientAddr }
		assert.NoError(t, server.Vouch(from("172.16.0.1")))
	})
}

func TestRefusalReachesTheDialer(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		err, _ := r.meet(nil, func(_ context.Context, s fabric.Session) error {
			assert.True(t, s.Refuse(reason.Busy))
			return nil
		})
		requireCode(t, reason.Busy, err)
	})
}

func TestAttachNeedsAGrant(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		client, server := r.sessions()
		require.NoError(t, follow(t.Context(), client, send))
		require.ErrorIs(t, follow(t.Context(), server, receive, reserve, attach), ringbuf.ErrProtocol)
	})
}

func TestProbeFindsAPathWithASmallMTU(t *testing.T) {
	c := steady(1)
	c.MTU = 4096
	onRig(t, c, func(t *testing.T, r *rig) {
		r.settings.RingSize = settings.MinRingSize
		r.net.SetPathMTU(1024)
		client, server, err := r.setUp()
		requireCode(t, reason.SetupFailed, err)
		assert.ErrorContains(t, err, "4096 bytes")
		assert.Nil(t, client)
		assert.Nil(t, server)
	})
}

func TestEveryBudgetEndsInALinkOrInMemlock(t *testing.T) {
	for side := range 2 {
		for limit, linked := settings.Size(0), false; !linked; limit += 2 * settings.KiB {
			require.Less(t, limit, settings.MiB)
			onRig(t, steady(uint64(limit)), func(t *testing.T, r *rig) {
				r.hosts()[side].Budget.SetLimit(limit)
				_, _, err := r.setUp()
				if linked = err == nil; !linked {
					assert.ErrorContains(t, err, string(reason.Memlock))
				}
			})
		}
	}
}

// eachCall runs a test for each call that a set-up makes on either host. The
// test plants a trigger there, and tries the set-up.
func eachCall(t *testing.T, test func(t *testing.T, r *rig, h *host, call sim.Call, nth int)) {
	var calls [2]sim.Counts
	onRig(t, steady(0), func(_ *testing.T, r *rig) {
		r.streams()
		calls = [2]sim.Counts{r.client.Counts(), r.server.Counts()}
	})
	seed := uint64(0)
	for side, name := range []string{"client", "server"} {
		for call := range sim.CallKinds {
			for nth := 1; nth <= calls[side].Calls[call]; nth++ {
				seed++
				t.Run(fmt.Sprint(name, " ", call, " ", nth), func(t *testing.T) {
					onRig(t, sim.Seeded(seed), func(t *testing.T, r *rig) { test(t, r, r.hosts()[side], call, nth) })
				})
			}
		}
	}
}

func TestFailedCallEndsOneSetUp(t *testing.T) {
	leak.Check(t)
	eachCall(t, func(t *testing.T, r *rig, h *host, call sim.Call, nth int) {
		h.FailCall(call, nth, reason.Permission)
		start := time.Now()
		_, _, err := r.setUp()
		require.ErrorIs(t, err, sim.ErrInjected)
		assert.Less(t, time.Since(start), r.settings.SetupTimeout, "neither end is left waiting")
		client, server := r.streams()
		require.NoError(t, exchange(client, server, 1, 100))
	})
}

func TestBreakAtAnyCallEndsOneSetUp(t *testing.T) {
	leak.Check(t)
	for _, fault := range sim.Faults() {
		t.Run(fault.String(), func(t *testing.T) {
			eachCall(t, func(t *testing.T, r *rig, h *host, call sim.Call, nth int) {
				h.BreakAtCall(call, nth, fault)
				if client, server, err := r.setUp(); err == nil {
					require.NotErrorIs(t, exchange(client, server, 1, 10000), errCorrupt)
				}
				require.Zero(t, h.Disarm())
				h.Restore()
				client, server := r.streams()
				require.NoError(t, exchange(client, server, 1, 100))
			})
		})
	}
}
