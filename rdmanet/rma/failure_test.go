package rma_test

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net"
	"os"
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
	"github.com/go-rdma/rdma/rdmanet/rma"
)

func testLostPeerFailsTheWaitingRequest(t *testing.T, n testnet.Network) {
	ctx := patient(t)
	a, b := pair(t, n, nil)
	key := expose(t, b, allocate(t, 8), rma.Write)
	var waiting, offered, own, last rma.Request
	require.NoError(t, a.Receive(1, rma.ExactTag, nil, &waiting))
	require.NoError(t, a.Send(1, payload(1, 100_000), &offered))
	require.NoError(t, b.Receive(2, rma.ExactTag, nil, &own))
	require.NoError(t, b.Send(3, payload(3, 30), &last))
	require.NoError(t, last.Wait(ctx))
	require.NoError(t, b.Close())

	assert.ErrorIs(t, own.Err(), rma.ErrClosed)
	assert.ErrorIs(t, waiting.Wait(ctx), rma.ErrPeerLost)
	assert.ErrorIs(t, offered.Wait(ctx), rma.ErrPeerLost)
	<-a.Done()
	assert.ErrorIs(t, a.Put(key.At(0), payload(1, 8), nil), rma.ErrPeerLost)
	assert.ErrorIs(t, b.Send(0, nil, nil), rma.ErrClosed)
	_, got := receive(t, a, 3, rma.ExactTag, 30)
	assert.Equal(t, payload(3, 30), got)
}

const ownedSize = 400_000

// ownRole listens on a host, and exposes a region to one client until its input ends.
func ownRole(args []string) error {
	ctx := context.Background()
	l, err := rma.Listen(args[0]+":0", &rma.Config{Connection: rdmanet.Config{SetupTimeout: testnet.Patience}})
	if err != nil {
		return err
	}
	fmt.Println(l.Addr())
	e, err := l.Accept(ctx)
	if err != nil {
		return err
	}
	region, err := rma.Allocate(ownedSize)
	if err != nil {
		return err
	}
	key, err := e.Expose(ctx, region, rma.Read|rma.Write)
	if err != nil {
		return err
	}
	b, _ := key.MarshalBinary()
	if err = e.Send(0, b, nil); err == nil {
		_, err = io.Copy(io.Discard, os.Stdin)
	}
	return err
}

func dialOwner(t *testing.T, host lab.Host, config rdmanet.Config) (*lab.Process, *rma.Endpoint, rma.Key) {
	owner := host.Start(t, "own", lab.Options{Args: []string{host.Addr().String()}})
	e, err := rma.Dial(patient(t), owner.Line(t), &rma.Config{Connection: config})
	require.NoError(t, err)
	t.Cleanup(func() { _ = e.Close() })
	require.Equal(t, config.Transports[0], e.Info().Transport, "%v", e.Info().Reason)
	key, err := receiveKey(patient(t), e)
	require.NoError(t, err)
	return owner, e, key
}

func roundTrip(t *testing.T, e *rma.Endpoint, key rma.Key, seed int) {
	t.Helper()
	ctx, want, got := patient(t), payload(seed, int(key.Size())), make([]byte, key.Size())
	require.NoError(t, e.Put(key.At(0), want, nil))
	require.NoError(t, e.Flush(ctx))
	require.NoError(t, e.Get(got, key.At(0), nil))
	require.NoError(t, e.Flush(ctx))
	require.True(t, bytes.Equal(want, got), "seed %d", seed)
}

func killOwner(t *testing.T, host lab.Host, transport rdmanet.Transport) {
	leak.Check(t)
	owner, e, key := dialOwner(t, host, testnet.Config(transport))
	roundTrip(t, e, key, 1)
	var r rma.Request
	require.NoError(t, e.Receive(0, rma.AnyTag, nil, &r))
	owner.Kill()
	assert.ErrorIs(t, r.Wait(patient(t)), rma.ErrPeerLost)
}

func TestKilledPeer(t *testing.T) {
	t.Run("tcp", func(t *testing.T) { killOwner(t, lab.Loopback(), rdmanet.TCP) })
	t.Run("shm", func(t *testing.T) { killOwner(t, lab.Loopback(), testnet.SharedMemory(t).Transport) })
}

func TestRDMAKilledPeer(t *testing.T) {
	_, peer := lab.RDMAHosts(t)
	killOwner(t, peer, rdmanet.RDMA)
}

func TestRDMACutPathLosesNoAccess(t *testing.T) {
	leak.Check(t)
	_, peer := lab.Guests(t)
	config := testnet.Config(rdmanet.RDMA)
	config.StallTimeout = 3 * time.Second
	_, e, key := dialOwner(t, peer, config)
	roundTrip(t, e, key, 1)
	require.True(t, e.Direct(key))
	peer.CutRoCE(t)
	roundTrip(t, e, key, 2)
	assert.False(t, e.Direct(key))
	assert.True(t, e.Info().Moved)
}

func TestBrokenPathLosesNoAccess(t *testing.T) {
	testnet.SharedMemory(t)
	for seed := range 60 {
		fault := sim.Faults()[seed%len(sim.Faults())]
		t.Run(fmt.Sprint(seed, fault), func(t *testing.T) {
			leak.Check(t)
			ctx, network := patient(t), sim.Start(t, sim.Seeded(uint64(seed)))
			near, settings := network.NewDevice(), testnet.SimSettings()
			settings.StallTimeout = 100 * time.Millisecond
			client, server := testnet.Between(testnet.SimTransport(near), testnet.SimTransport(network.NewDevice()), settings).Pair(t)
			user, owner := endpoints(t, client, server, nil)
			key, counter := expose(t, owner, allocate(t, 100_000), rma.Read|rma.Write), allocate(t, 8)
			word := rma.AtomicAt[uint64](user, expose(t, owner, counter, rma.Modify).At(0))
			near.BreakAfter(seed, fault)
			for i := range 5 {
				require.NoError(t, word.Start(rma.Add, 1, 0, nil))
				roundTrip(t, user, key, i)
			}
			require.NoError(t, user.Flush(ctx))
			count, err := rma.View[atomic.Uint64](counter, 0, 1)
			require.NoError(t, err)
			assert.Equal(t, uint64(5), count[0].Load())
			assert.False(t, user.Direct(key))
		})
	}
}

func TestOffloadedAtomicIsNeverRepeated(t *testing.T) {
	leak.Check(t)
	ctx := patient(t)
	near, n := breakable(t, 1)
	client, server := n.Pair(t)
	user, owner := endpoints(t, client, server, nil)
	word := rma.AtomicAt[uint64](user, expose(t, owner, allocate(t, 8), rma.Modify|rma.OffloadAtomics).At(0))
	near.BreakAfter(0, sim.CompletionError)
	_, err := word.Add(ctx, 1)
	require.ErrorIs(t, err, rma.ErrUncertain)
	sum, err := word.Add(ctx, 10)
	require.NoError(t, err)
	assert.Equal(t, uint64(10), sum)
}

func TestStrangersNeverReachAccept(t *testing.T) {
	leak.Check(t)
	ctx := patient(t)
	l, err := rma.Listen("127.0.0.1:0", nil)
	require.NoError(t, err)
	for _, words := range [][]byte{nil, payload(1, 100)} {
		stranger, err := net.Dial("tcp", l.Addr().String())
		require.NoError(t, err)
		defer stranger.Close()
		_, err = stranger.Write(words)
		require.NoError(t, err)
	}
	client, err := rma.Dial(ctx, l.Addr().String(), nil)
	require.NoError(t, err)
	defer client.Close()
	server, err := l.Accept(ctx)
	require.NoError(t, err)
	defer server.Close()
	assert.Equal(t, client.LocalAddr().String(), server.RemoteAddr().String())
	require.NoError(t, l.Close())
	_, err = l.Accept(ctx)
	assert.ErrorIs(t, err, rma.ErrClosed)
}

// breakable returns a simulated network, and the device that it dials through.
func breakable(t *testing.T, seed uint64) (*sim.Device, testnet.Network) {
	testnet.SharedMemory(t)
	network := sim.Start(t, sim.Seeded(seed))
	near := network.NewDevice()
	return near, testnet.Between(testnet.SimTransport(near), testnet.SimTransport(network.NewDevice()), testnet.SimSettings())
}

func awaitMove(t *testing.T, all ...*rma.Endpoint) {
	for _, e := range all {
		require.Eventually(t, func() bool { return e.Info().Moved }, testnet.Patience, time.Millisecond)
	}
}

func TestOffloadEndsWithThePath(t *testing.T) {
	leak.Check(t)
	near, n := breakable(t, 1)
	ctx, region := patient(t), allocate(t, 8)
	var words []rma.Atomic[uint64]
	var all []*rma.Endpoint
	for range 2 {
		client, server := n.Pair(t)
		user, owner := endpoints(t, client, server, nil)
		words = append(words, rma.AtomicAt[uint64](user, expose(t, owner, region, rma.Modify|rma.OffloadAtomics).At(0)))
		all = append(all, user, owner)
	}
	near.Break(sim.CompletionError)
	awaitMove(t, all...)
	for i, word := range words {
		sum, err := word.Add(ctx, 1)
		require.NoError(t, err)
		assert.EqualValues(t, i+1, sum)
	}
}

func TestCardWithoutAtomicsIsGivenNone(t *testing.T) {
	leak.Check(t)
	ctx, n, region := patient(t), testnet.Sim(t, 1), allocate(t, 8)
	user, owner := pair(t, n, nil)
	_, otherOwner := pair(t, n, nil)
	rma.LackAtomics(user)
	word := rma.AtomicAt[uint64](user, expose(t, owner, region, rma.Modify|rma.OffloadAtomics).At(0))
	other := expose(t, otherOwner, region, rma.Modify|rma.OffloadAtomics)
	_, err := word.Add(ctx, 1)
	require.ErrorIs(t, err, rma.ErrOffloaded)
	require.NoError(t, otherOwner.Revoke(ctx, other))
	sum, err := word.Add(ctx, 1)
	require.NoError(t, err)
	assert.Equal(t, uint64(1), sum)
}
