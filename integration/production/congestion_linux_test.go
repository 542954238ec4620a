package production

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// sumRole answers each stream with its checksum, and keeps the connection open.
func sumRole(args []string) error {
	_, err := listenAndServe(args[0], func(c net.Conn) {
		var size int64
		for binary.Read(c, binary.BigEndian, &size) == nil {
			sum := crc32.NewIEEE()
			_, _ = io.CopyN(sum, c, size)
			_, _ = c.Write(sum.Sum(nil))
		}
	})
	if err != nil {
		return err
	}
	return commands{}.serve()
}

// bulk has all connections write to sumRole at once, each in one call.
func (c *crowd) bulk(size int) error {
	all := testnet.Payload{Seed: 5, Size: size + len(c.conns)}.Bytes()
	return each(len(c.conns), len(c.conns), func(i int) error {
		conn, data := c.conns[i], all[i:][:size]
		var sum uint32
		err := binary.Write(conn, binary.BigEndian, int64(size))
		_, writeErr := conn.Write(data)
		if err = errors.Join(err, writeErr, binary.Read(conn, binary.BigEndian, &sum)); err == nil && sum != crc32.ChecksumIEEE(data) {
			err = fmt.Errorf("connection %d changed its bytes", i)
		}
		return err
	})
}

// The stall timeout is the default one. The acknowledgement timeout is not: on a
// busy machine the emulated cable holds seconds of packets, and a device that sends
// them again sooner fills it with duplicates until nothing else gets through.
func TestRDMACongestionIsNoPathFailure(t *testing.T) {
	here, peer := lab.Guests(t)
	o := lab.Options{Args: []string{peer.Addr().String()}, Env: []string{"RDMANET_SETUP_TIMEOUT=20s", "RDMANET_ACK_TIMEOUT=2200ms"}}
	server := peer.Start(t, "sum", o)
	client := startCrowd(t, here, server.Line(t), o)
	require.Equal(t, "ok", ask(t, client, "dial 24"))
	require.Equal(t, "ok", ask(t, client, fmt.Sprint("bulk ", 2<<20)))
	assert.Equal(t, "map[]", ask(t, client, "reasons"))
	assert.Equal(t, "0 24 0", ask(t, server, "open"))
}

// Its neighbour makes the broken link look congested, which delays its move only.
func TestOneBrokenLinkOnABusyPathMoves(t *testing.T) {
	leak.Check(t)
	network, s := sim.Start(t, sim.Config{Seed: 1, MTU: 1024, Slowness: 2}), testnet.SimSettings()
	s.StallTimeout = 300 * time.Millisecond
	device := network.NewDevice()
	n := testnet.Between(testnet.SimTransport(device), testnet.SimTransport(network.NewDevice()), s)
	broken, brokenPeer := n.Pair(t)
	device.Break(sim.LoseOutgoing)
	busy, busyPeer := n.Pair(t)

	var stall atomic.Int64
	defer rdmanet.Observe(func(e rdmanet.Event) {
		if e.Kind == rdmanet.EventMoved && e.Local.String() == broken.LocalAddr().String() {
			stall.Store(int64(e.Info.Stall))
		}
	})()
	held := testnet.Payload{Seed: 6, Size: 500}
	sent := make(chan error, 1)
	go func() { sent <- held.Send(broken) }()
	for seed, end := uint64(0), time.Now().Add(testnet.Patience); stall.Load() == 0; seed++ {
		p := testnet.Payload{Seed: seed, Size: 200}
		require.NoError(t, errors.Join(p.Send(busy), p.Verify(busyPeer)))
		require.True(t, time.Now().Before(end), "the broken link never moved")
		time.Sleep(time.Millisecond)
	}
	require.NoError(t, errors.Join(held.Verify(brokenPeer), <-sent))
	assert.Greater(t, time.Duration(stall.Load()), 2*s.StallTimeout)
	n.RequireTransport(t, busy)
}
