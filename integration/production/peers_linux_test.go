package production

import (
	"errors"
	"io"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

type peerTest func(t *testing.T, n testnet.Network, peer lab.Host)

var peerTests = map[string]peerTest{
	"killed":  killedPeerIsNoticedWithoutKeepalive,
	"stopped": stoppedReaderIsKeptAndHoldsUpNobody,
}

func TestPeers(t *testing.T) {
	for name, test := range peerTests {
		t.Run(name, func(t *testing.T) { leak.Check(t); test(t, testnet.SharedMemory(t), lab.Loopback()) })
	}
}

func TestRDMAPeers(t *testing.T) {
	_, peer := lab.RDMAHosts(t)
	for name, test := range peerTests {
		t.Run(name, func(t *testing.T) { leak.Check(t); test(t, testnet.RDMA(t), peer) })
	}
}

func dialEcho(t *testing.T, n testnet.Network, address string) rdmanet.Conn {
	t.Helper()
	dialed, err := n.Dial(t.Context(), "tcp", address)
	c := n.Adopt(t, dialed, err)
	require.NoError(t, c.SetDeadline(time.Now().Add(testnet.Patience)))
	require.NoError(t, echo(c, testnet.Payload{Seed: 1, Size: 3000}))
	return c
}

func killedPeerIsNoticedWithoutKeepalive(t *testing.T, n testnet.Network, peer lab.Host) {
	server, address := startEcho(t, peer, lab.Options{Env: patient})
	reading, writing := dialEcho(t, n, address), dialEcho(t, n, address)
	require.NoError(t, errors.Join(reading.SetKeepAlive(false), writing.SetKeepAlive(false)))
	read, written := make(chan error), make(chan error)
	go func() { _, err := reading.Read(make([]byte, 1)); read <- err }()
	go func() { written <- testnet.Payload{Size: 1 << 30}.Send(writing) }()

	time.Sleep(50 * time.Millisecond)
	server.Kill()
	assert.ErrorIs(t, <-read, io.EOF)
	err := <-written
	assert.True(t, errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET), "got %v", err)
}

func stoppedReaderIsKeptAndHoldsUpNobody(t *testing.T, n testnet.Network, peer lab.Host) {
	config := testnet.Config(n.Transport)
	config.StallTimeout = time.Second
	n = testnet.New(n.Host, config)
	stopped, address := startEcho(t, peer, lab.Options{Env: patient})
	_, other := startEcho(t, peer, lab.Options{Env: patient})
	slow, healthy := dialEcho(t, n, address), dialEcho(t, n, other)
	require.NoError(t, slow.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1}))

	stopped.Signal(syscall.SIGSTOP)
	done := make(chan error, 1)
	go func() { done <- echo(slow, testnet.Payload{Seed: 2, Size: 3 << 20}) }()
	for seed, end := uint64(0), time.Now().Add(3*time.Second); time.Now().Before(end); seed++ {
		require.NoError(t, echo(healthy, testnet.Payload{Seed: seed, Size: 3000}))
		time.Sleep(10 * time.Millisecond)
	}
	require.Empty(t, done)
	stopped.Signal(syscall.SIGCONT)
	require.NoError(t, <-done)
	n.RequireTransport(t, slow, healthy)
}

// A move must not need the stopped process, and TCP must not give up on it either.
func TestStoppedReaderIsKeptAcrossAMove(t *testing.T) {
	leak.Check(t)
	stopped, address := startEcho(t, lab.Loopback(), lab.Options{Env: patient})
	c := dialEcho(t, testnet.SharedMemory(t), address)
	require.NoError(t, c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 1}))
	stopped.Signal(syscall.SIGSTOP)
	done := make(chan error, 1)
	go func() { done <- echo(c, testnet.Payload{Seed: 3, Size: 20 << 20}) }()
	defer rdmanet.Resume(rdmanet.SharedMemory)
	require.Equal(t, 1, rdmanet.Drain(rdmanet.SharedMemory))
	time.Sleep(3 * time.Second)
	stopped.Signal(syscall.SIGCONT)
	require.NoError(t, <-done)
	assert.True(t, rdmanet.Inspect(c).Moved)
}

// Keepalive finds it, as on TCP.
func TestRDMASilentHostIsNoticedDuringARead(t *testing.T) {
	leak.Check(t)
	_, peer := lab.Guests(t)
	_, address := startEcho(t, peer, lab.Options{})
	c := dialEcho(t, testnet.New(peer.Addr(), rdmanet.Config{Transports: []rdmanet.Transport{rdmanet.RDMA}, SetupTimeout: testnet.Patience}), address)
	require.NoError(t, c.SetKeepAliveConfig(net.KeepAliveConfig{Enable: true, Idle: time.Second, Interval: time.Second, Count: 2}))
	peer.CutAll(t)
	_, err := c.Read(make([]byte, 1))
	require.NotErrorIs(t, err, os.ErrDeadlineExceeded)
	require.ErrorIs(t, err, syscall.ECONNRESET)
}
