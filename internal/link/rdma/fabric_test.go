package rdma_test

import (
	"context"
	"net/netip"
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
)

// asked is a provider that notes its arguments and has no route.
type asked struct {
	source  netip.Addr
	addr    netip.AddrPort
	options rc.Options
}

func (a *asked) Resolve(_ context.Context, source netip.Addr, remote netip.AddrPort, o rc.Options) (rc.QueuePair, error) {
	*a = asked{source, remote, o}
	return nil, reason.New(reason.NoRoute, "none")
}

func (a *asked) Listen(local netip.AddrPort, _ bool, o rc.Options) (rc.Listener, error) {
	*a = asked{addr: local, options: o}
	return nil, reason.New(reason.NoRoute, "none")
}

// variables are the values of RDMANET_* variables.
type variables map[string]string

func (v variables) settings(t *testing.T) *settings.Settings {
	s, err := settings.FromEnv(func(name string) string { return v[name] })
	require.NoError(t, err)
	return s
}

func TestKnockChoosesAddresses(t *testing.T) {
	mapping := variables{"RDMANET_ADDRESS_MAP": "10.0.0.0/24=192.168.7.0/24,203.0.113.0/24=198.51.100.0/24"}
	listing := variables{"RDMANET_DESTINATIONS": "203.0.113.0/24"}
	for name, c := range map[string]struct {
		variables            variables
		from, to             string
		onLink               bool
		wantSource, wantAddr string // no address means that the knock is not allowed
	}{
		"private":             {nil, "10.0.0.1", "10.0.0.2", false, "10.0.0.1", "10.0.0.2"},
		"shared space":        {nil, "10.0.0.1", "100.64.0.2", false, "10.0.0.1", "100.64.0.2"},
		"loopback":            {nil, "127.0.0.1", "127.0.0.1", true, "", "127.0.0.1"},
		"public":              {nil, "10.0.0.1", "203.0.113.2", false, "", ""},
		"public on the link":  {nil, "203.0.113.1", "203.0.113.2", true, "203.0.113.1", "203.0.113.2"},
		"public and listed":   {listing, "10.0.0.1", "203.0.113.2", false, "10.0.0.1", "203.0.113.2"},
		"private, not listed": {listing, "10.0.0.1", "10.0.0.2", true, "", ""},
		"both mapped":         {mapping, "10.0.0.1", "10.0.0.2", false, "192.168.7.1", "192.168.7.2"},
		"only remote mapped":  {mapping, "10.9.0.1", "203.0.113.2", false, "", "198.51.100.2"},
		"only source mapped":  {mapping, "10.0.0.1", "10.9.0.2", false, "", "10.9.0.2"},
	} {
		t.Run(name, func(t *testing.T) {
			var got asked
			_, err := (&rc.Fabric{Provider: &got}).Knock(t.Context(), fabric.Target{
				Addr: netip.MustParseAddrPort(c.to + ":80"), Source: netip.MustParseAddr(c.from), OnLink: c.onLink,
			}, c.variables.settings(t))
			if c.wantAddr == "" {
				requireCode(t, reason.NotAllowed, err)
				assert.Zero(t, got)
				return
			}
			source, _ := netip.ParseAddr(c.wantSource)
			assert.Equal(t, source, got.source)
			assert.Equal(t, c.wantAddr+":80", got.addr.String())
		})
	}
}

func TestOpenPassesSettingsOn(t *testing.T) {
	var got asked
	f := &rc.Fabric{Provider: &got}
	s := variables{
		"RDMANET_ADDRESS_MAP": "0.0.0.0/4=192.0.0.0/4", "RDMANET_DEVICES": "mlx5_1",
		"RDMANET_TYPE_OF_SERVICE": "106", "RDMANET_STALL_TIMEOUT": "8s",
	}.settings(t)
	_, _ = f.Open(fabric.Binding{Addr: serverAddr}, s)
	assert.Equal(t, "202.0.0.2:7000", got.addr.String())
	assert.Equal(t, rc.Options{Devices: []string{"mlx5_1"}, TypeOfService: 106, AckTimeout: 4 * time.Second}, got.options)

	s.AckTimeout = time.Millisecond
	_, _ = f.Open(fabric.Binding{Addr: netip.MustParseAddrPort("0.0.0.0:80")}, s)
	assert.Equal(t, "0.0.0.0:80", got.addr.String())
	assert.Equal(t, time.Millisecond, got.options.AckTimeout)
}

func TestKnockSaysWhyNobodyOpens(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := r.client.Knock(ctx, target, &r.settings)
		requireCode(t, reason.PlainPeer, err)
		r.net.Mute(serverAddr.Addr(), true)
		_, err = r.client.Knock(ctx, target, &r.settings)
		requireCode(t, reason.NoAnswer, err)
	})
}

func TestAmpleBudgetGivesLargeRings(t *testing.T) {
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		r.settings.RingSize = 0
		client, _ := r.sessions()
		assert.EqualValues(t, settings.MiB, client.RingSize())
	})
}

func TestEightMiBHoldSixtyFourConnections(t *testing.T) {
	if os.Getpagesize() > 16<<10 {
		t.Skip("pages this large take more")
	}
	onRig(t, steady(1), func(t *testing.T, r *rig) {
		r.settings.RingSize = 0
		r.client.Budget.SetLimit(8 * settings.MiB)
		for range 64 {
			client, _ := r.sessions()
			require.GreaterOrEqual(t, settings.Size(client.RingSize()), 32*settings.KiB)
			require.NoError(t, client.Reserve(client.RingSize()))
		}
	})
}
