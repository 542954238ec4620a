package listener_test

import (
	"errors"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/listener"
	"github.com/go-rdma/rdma/rdmanet"
)

const (
	limit  = 4
	excess = 30
)

// rig is a listener with low limits, and a dialer for it.
type rig struct {
	*listener.Listener
	t        *testing.T
	client   fabric.Fabric
	dialer   *fallback.Dialer
	settings *settings.Settings
	pinned   func() settings.Size // by the listener
	dialed   map[string]net.Conn  // by local address, until accepted
}

func onBothFabrics(t *testing.T, test func(*testing.T, *rig)) {
	t.Run("shm", func(t *testing.T) {
		leak.Check(t)
		test(t, newRig(t, shm.Fabric{}, shm.Fabric{}, func() settings.Size { return 0 }))
	})
	t.Run("sim", func(t *testing.T) {
		leak.Check(t)
		network := sim.Start(t, sim.Seeded(7))
		server := testnet.SimTransport(network.NewDevice())
		pinned := func() settings.Size { used, _ := server.Budget.Usage(); return used }
		test(t, newRig(t, testnet.SimTransport(network.NewDevice()), server, pinned))
	})
}

func newRig(t *testing.T, client, server fabric.Fabric, pinned func() settings.Size) *rig {
	s := testnet.SimSettings()
	s.Transports = transport.All
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	l := listener.New(tcp, listener.Config{Fabrics: []fabric.Fabric{server}, Settings: s, Ledger: ledger.Process})
	t.Cleanup(func() { _ = l.Close() })
	l.SetLimits(limit, limit)
	require.NoError(t, l.SetDeadline(time.Now().Add(testnet.Patience)))
	return &rig{
		Listener: l, t: t, client: client, settings: s, pinned: pinned, dialed: map[string]net.Conn{},
		dialer: &fallback.Dialer{Fabrics: []fabric.Fabric{client}, Ledger: ledger.Process},
	}
}

func (r *rig) dial() rdmanet.Info {
	r.t.Helper()
	c, err := r.dialer.Dial(r.t.Context(), new(net.Dialer), r.settings, "tcp", r.Addr().String())
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = c.Close() })
	r.dialed[c.LocalAddr().String()] = c
	return rdmanet.Inspect(c)
}

func (r *rig) dialFast() {
	r.t.Helper()
	info := r.dial()
	require.Equal(r.t, r.client.Transport().String(), info.Transport.String(), info.Reason)
}

func (r *rig) awaitLoad(setups, queued int) {
	r.t.Helper()
	require.Eventually(r.t, func() bool { s, q := r.Load(); return s == setups && q == queued }, testnet.Patience, time.Millisecond)
}

// overload requires that further dials are told why they get TCP, which a dial
// that timed out is not, and that the listener holds nothing for them.
func (r *rig) overload() {
	r.t.Helper()
	setups, queued := r.Load()
	pinned := r.pinned()
	for range excess {
		info := r.dial()
		require.Equal(r.t, rdmanet.ReasonBusy, info.Code, info.Reason)
	}
	// An accept that the listener had begun takes one more from the kernel.
	setupsNow, queuedNow := r.Load()
	assert.Equal(r.t, setups, setupsNow)
	assert.LessOrEqual(r.t, queuedNow, queued+1)
	assert.Equal(r.t, pinned, r.pinned())
}

// acceptAll requires that every dial so far has a working connection.
func (r *rig) acceptAll() {
	r.t.Helper()
	for len(r.dialed) > 0 {
		accepted, err := r.Accept()
		require.NoError(r.t, err)
		r.t.Cleanup(func() { _ = accepted.Close() })
		from := accepted.RemoteAddr().String()
		require.Contains(r.t, r.dialed, from)
		payload := testnet.Payload{Seed: uint64(len(r.dialed)), Size: 2000}
		require.NoError(r.t, errors.Join(payload.Send(r.dialed[from]), r.dialed[from].Close(), payload.VerifyAll(accepted)))
		delete(r.dialed, from)
	}
}

func TestPastTheLimitOnSetUpsDialsGetTCP(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		route, err := sock.Route(sock.AddrPort(r.Addr()))
		require.NoError(t, err)
		var silent []fabric.Session
		for range limit {
			s, err := r.client.Knock(t.Context(), route, r.settings)
			require.NoError(t, err)
			t.Cleanup(s.Close)
			silent = append(silent, s)
		}
		r.awaitLoad(limit, 0)
		r.overload()
		r.acceptAll()

		silent[0].Close()
		r.awaitLoad(limit-1, 0)
		r.dialFast()
		r.acceptAll()
	})
}

func TestPastTheLimitOnTheQueueDialsGetTCP(t *testing.T) {
	onBothFabrics(t, func(_ *testing.T, r *rig) {
		for i := range limit {
			r.dialFast()
			r.awaitLoad(0, i+1)
		}
		r.overload()
		r.acceptAll()
		r.dialFast()
		r.acceptAll()
	})
}

// An announcement makes the listener accept from the kernel with no Accept waiting.
func TestAnAnnouncementPullsInNoMorePlainClientsThanTheLimit(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		for range excess {
			c, err := net.Dial("tcp", r.Addr().String())
			require.NoError(t, err)
			t.Cleanup(func() { _ = c.Close() })
			r.dialed[c.LocalAddr().String()] = c
		}
		hasty := *r.settings
		hasty.SetupTimeout = time.Second
		r.settings = &hasty
		info := r.dial()
		assert.Equal(t, rdmanet.ReasonNotSeen, info.Code, info.Reason)
		r.awaitLoad(0, limit)
		r.acceptAll()
	})
}
