package integration

import (
	"errors"
	"fmt"
	"net"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// In a storm, a reader and a writer on each side sleep and wake for every few
// bytes. Nothing polls, no deadline is set and the watchdog is hours away, so one
// lost wake-up stops the stream for good.
const noWatchdog = 24 * time.Hour

var tinyRings = []int{64, 128, 512, 4 * kib}

// storm plays side 0 or 1. Each direction fills the ring laps times.
func storm(c net.Conn, side, laps int) error {
	ring := rdmanet.Inspect(c).RingSize
	payload := func(from int) testnet.Payload {
		return testnet.Payload{Seed: uint64(ring + from), Size: laps*ring + from}
	}
	sent := start(func() error { return errors.Join(payload(side).Send(c), c.(rdmanet.Conn).CloseWrite()) })
	if err := payload(1 - side).VerifyAll(c); err != nil {
		return errors.Join(err, c.Close(), <-sent)
	}
	return <-sent
}

const sharedMemoryLaps = 5000

func stormNetwork(ring int) testnet.Network {
	config := testnet.Config(rdmanet.SharedMemory)
	config.RingSize, config.Spin, config.StallTimeout = ring, -1, noWatchdog
	return testnet.New(lab.Loopback().Addr(), config)
}

// stormRole listens with the ring size in its argument, and plays side 1.
func stormRole(args []string) error {
	ring, err := strconv.Atoi(args[0])
	if err != nil {
		return err
	}
	n := stormNetwork(ring)
	c, err := connectOnce(n, false, n.Host.String())
	if err != nil {
		return err
	}
	return errors.Join(checkTransport(n, c), storm(c, 1, sharedMemoryLaps), c.Close())
}

func TestTinyRingsNeverStall(t *testing.T) {
	requireLinux(t)
	for _, ring := range tinyRings {
		t.Run(fmt.Sprint("shm/", ring), func(t *testing.T) {
			leak.Check(t)
			n := stormNetwork(ring)
			peer := lab.Loopback().Start(t, "storm", lab.Options{Args: []string{strconv.Itoa(ring)}})
			dialed, err := n.Dial(t.Context(), "tcp", peer.Line(t))
			c := n.Adopt(t, dialed, err)
			require.Equal(t, ring, rdmanet.Inspect(c).RingSize)
			require.NoError(t, await(t, start(func() error { return storm(c, 0, sharedMemoryLaps) })))
			require.False(t, rdmanet.Inspect(c).Moved)
			require.NoError(t, peer.Wait(t))
		})
		for seed := range uint64(3) {
			t.Run(fmt.Sprint("sim/", ring, "/", seed), func(t *testing.T) {
				leak.Check(t)
				network, s := sim.Start(t, sim.Seeded(uint64(ring)+seed)), testnet.SimSettings()
				s.RingSize, s.Spin, s.StallTimeout = settings.Size(ring), 0, noWatchdog
				n := testnet.Between(testnet.SimTransport(network.NewDevice()), testnet.SimTransport(network.NewDevice()), s)
				client, server := n.Pair(t)
				require.Equal(t, ring, rdmanet.Inspect(client).RingSize)
				var sides errgroup.Group
				sides.Go(func() error { return storm(client, 0, 300) })
				sides.Go(func() error { return storm(server, 1, 300) })
				require.NoError(t, await(t, start(sides.Wait)))
				n.RequireTransport(t, client, server)
			})
		}
	}
}
