package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestSilentHostCostsOneWaitAndIsFoundAgain(t *testing.T) {
	r := simRig(t)
	r.client.settings.SetupTimeout = brief
	r.network.Mute(loopback, true)
	r.listen()
	for range 3 {
		r.requireFallback(rdmanet.ReasonNoAnswer, rdmanet.ReasonPlainPeer)
	}
	assert.LessOrEqual(t, r.client.dials.Load(), int32(2), "one dial, and perhaps one retry behind it")

	r.network.Mute(loopback, false)
	r.client.settings = testnet.SimSettings()
	for deadline := time.Now().Add(testnet.Patience); ; time.Sleep(100 * time.Millisecond) {
		if client, _ := r.connect(); client.Transport == rdmanet.RDMA {
			break
		}
		require.True(t, time.Now().Before(deadline), "the host was never tried again")
	}
}

func TestRequestToASilentHostEndsWithItsLastConnection(t *testing.T) {
	for name, known := range map[string]bool{"the first request": false, "a later probe": true} {
		t.Run(name, func(t *testing.T) {
			r := simRig(t)
			r.network.Mute(loopback, true)
			r.listen()
			if known {
				r.client.settings.SetupTimeout = brief
				c := r.dial(r.address())
				require.Equal(t, rdmanet.ReasonNoAnswer, rdmanet.Inspect(c).Code)
				eventually(t, "the request runs out of time", func() bool { return r.client.dialing.Load() == 0 })
				require.NoError(t, c.Close())
			}
			r.client.settings = testnet.SimSettings()
			r.client.settings.SetupTimeout = time.Hour
			r.asAProgram()
			var conns []net.Conn
			for before := r.client.dials.Load(); r.client.dials.Load() == before; time.Sleep(100 * time.Millisecond) {
				conns = append(conns, r.dial(r.address()))
			}
			last := r.dial(r.address())
			for _, c := range conns {
				require.NoError(t, c.Close())
			}
			assert.Never(t, func() bool { return r.client.dialing.Load() == 0 }, 100*time.Millisecond, time.Millisecond)
			require.NoError(t, last.Close())
			eventually(t, "the request ends", func() bool { return r.client.dialing.Load() == 0 })
		})
	}
}

// plainRole listens on the host in its argument until its input ends, and accepts nothing.
func plainRole(args []string) error {
	l, err := net.Listen("tcp", net.JoinHostPort(args[0], "0"))
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, l.Close())
}

func TestRDMANoGoroutineWaitsForASilentHost(t *testing.T) {
	leak.Check(t)
	_, peer := lab.Guests(t)
	peer.CutRoCE(t)
	address := peer.Start(t, "plain", lab.Options{Args: []string{peer.Addr().String()}}).Line(t)
	before := goleak.IgnoreCurrent()
	ctx, cancel := context.WithTimeout(t.Context(), 4*time.Second) // of which the dial waits a quarter
	defer cancel()
	d := rdmanet.Dialer{Config: rdmanet.Config{SetupTimeout: time.Hour}}
	c, err := d.DialContext(ctx, "tcp", address)
	require.NoError(t, err)
	require.ErrorContains(t, goleak.Find(before), "tryRemote")
	require.NoError(t, c.Close())
	for deadline := time.Now().Add(testnet.Patience / 6); goleak.Find(before) != nil && time.Now().Before(deadline); {
		time.Sleep(10 * time.Millisecond)
	}
	require.NoError(t, goleak.Find(before))
}

func TestSilentHostLeavesMostOfTheDeadlineToTCP(t *testing.T) {
	r := simRig(t)
	r.client.settings.SetupTimeout = 2 * time.Second
	r.network.Mute(loopback, true)
	r.listen()
	ctx, cancel := context.WithTimeout(t.Context(), 1500*time.Millisecond)
	defer cancel()
	client, _ := r.requireWorks(r.keep(r.dialer.Dial(ctx, &r.base, r.client.settings, "tcp", r.listener.Addr().String())))
	assert.Equal(t, rdmanet.ReasonNoAnswer, client.Code)
}

func TestPathWithASmallMTUIsFoundAtSetUp(t *testing.T) {
	r := simRig(t)
	r.client.settings.StallTimeout, r.server.settings.StallTimeout = 2*brief, 2*brief
	r.network.SetPathMTU(200)
	r.requireOneTry(rdmanet.ReasonSetupFailed)
}

// A card fails the probe with a completion error, ahead of any time limit of set-up.
func TestCardThatGivesUpOnASmallMTUCostsOneDial(t *testing.T) {
	r := simRigWith(t, sim.Config{Seed: 1, MTU: 1024, Slowness: 2, GivesUp: true})
	r.client.settings.AckTimeout, r.server.settings.AckTimeout = brief/8, brief/8
	r.network.SetPathMTU(200)
	r.requireOneTry(rdmanet.ReasonSetupFailed)
}

// unusable ends a dial at the step after the check of its destination.
type unusable struct{ rc.Provider }

func (unusable) Usable([]string) error { return reason.New(reason.NoDevice, "none") }

func TestPublicAddressesAreLeftAloneUnlessListed(t *testing.T) {
	r := simRig(t)
	transport := &rdma.Transport{Provider: unusable{}}
	locate := func(address string, onLink bool) reason.Code {
		_, err := transport.Locate(nil, sock.Target{Addr: netip.MustParseAddrPort(address), OnLink: onLink}, r.client.settings)
		require.Error(t, err)
		return reason.Of(err).Code
	}
	assert.Equal(t, reason.NotAllowed, locate("203.0.113.5:80", false))
	assert.Equal(t, reason.NoDevice, locate("203.0.113.5:80", true))
	assert.Equal(t, reason.NoDevice, locate("10.9.0.5:80", false))

	r.client.settings.Destinations = []netip.Prefix{netip.MustParsePrefix("203.0.113.0/24")}
	assert.Equal(t, reason.NoDevice, locate("203.0.113.5:80", false))
	assert.Equal(t, reason.NotAllowed, locate("10.9.0.5:80", false))
}

func TestSeparateNetworksNeedTheMappingOnBothSides(t *testing.T) {
	toRDMA := func(netip.Addr) netip.Addr { return netip.MustParseAddr("10.7.0.1") }
	r := simRig(t)
	r.server.settings.MapAddress = toRDMA
	r.listen()
	r.requireFallback(rdmanet.ReasonPlainPeer, rdmanet.ReasonPlainPeer)
	r.client.settings.MapAddress = toRDMA
	r.requireAccelerated()
}

func TestCalledAddressMustBeTheRDMASource(t *testing.T) {
	r := simRig(t)
	r.client.redirect = func(a *link.Address) { a.Source = netip.MustParseAddr("10.0.0.9") }
	address := netip.MustParseAddr("10.7.0.1")
	r.server.settings.MapAddress = func(netip.Addr) netip.Addr { return address }
	r.client.settings.MapAddress = func(a netip.Addr) netip.Addr {
		if a.IsLoopback() {
			return address
		}
		return netip.MustParseAddr("10.7.0.9")
	}
	r.listen()
	r.requireFallback(rdmanet.ReasonUntrusted, rdmanet.ReasonUntrusted)
}

// The next connection to the same server may have another mark, however slow the check was.
func TestVerdictOnARouteReachesBothEndsAndHoldsForOneConnection(t *testing.T) {
	for _, end := range []string{"client", "server"} {
		t.Run(end, func(t *testing.T) {
			r := simRig(t)
			var checks atomic.Int32
			map[string]*side{"client": r.client, "server": r.server}[end].verify = func() error {
				if checks.Add(1) > 1 {
					return nil
				}
				time.Sleep(brief)
				return reason.New(reason.IPsec, "encrypted")
			}
			r.listen()
			r.requireFallback(rdmanet.ReasonIPsec, rdmanet.ReasonIPsec)
			r.requireAccelerated()
		})
	}
}
