package testnet

import (
	"context"
	"net"
	"runtime"
	"testing"

	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/fabric/rc"
	"github.com/go-rdma/rdma/internal/fabric/sim"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/pinned"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/listener"
	"github.com/go-rdma/rdma/rdmanet"
)

// Sim returns RDMA between two simulated devices, which the seed shapes. The
// test fails if they are misused, or still in use when it ends.
func Sim(t testing.TB, seed uint64) Network {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("doors need Linux")
	}
	network := sim.Start(t, sim.Seeded(seed))
	return Between(SimFabric(network.NewDevice()), SimFabric(network.NewDevice()), SimSettings())
}

// SimFabric returns the RDMA transport on a simulated device, with ample pinned memory.
func SimFabric(d *sim.Device) *rc.Fabric {
	return &rc.Fabric{Provider: d, Budget: pinned.NewBudget(settings.GiB)}
}

// SimSettings are the counterpart of Config(rdmanet.RDMA).
func SimSettings() *settings.Settings {
	s, config := settings.Default(), Config(rdmanet.RDMA)
	s.Transports = transport.SetOf(transport.RDMA, transport.TCP)
	s.SetupTimeout, s.StallTimeout = config.SetupTimeout, config.StallTimeout
	return &s
}

// Between returns a network on loopback that dials through one fabric and
// listens on the other. A test that injects faults makes its own with SimFabric.
func Between(dialing, listening *rc.Fabric, s *settings.Settings) Network {
	dialer := &fallback.Dialer{Fabrics: []fabric.Fabric{dialing}, Ledger: ledger.Process}
	return Network{
		Name:      "sim",
		Transport: rdmanet.RDMA,
		Host:      loopback,
		Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			return dialer.Dial(ctx, &net.Dialer{}, s, network, address)
		},
		Listen: func(network, address string) (net.Listener, error) {
			l, err := net.Listen(network, address)
			tcp, ok := l.(*net.TCPListener)
			if !ok {
				return l, err
			}
			return listener.New(tcp, listener.Config{Fabrics: []fabric.Fabric{listening}, Settings: s, Ledger: ledger.Process}), nil
		},
		TransportOf: func(c net.Conn) rdmanet.Transport { return rdmanet.Inspect(c).Transport },
	}
}
