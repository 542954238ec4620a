// Package testnet lets one test run on every transport, and on package net as
// the reference.
package testnet

import (
	"context"
	"net"
	"net/netip"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/rdmanet"
)

// Patience is how long a test waits for something that must happen. It is a
// guard against hanging, long enough for a busy emulated guest.
const Patience = 60 * time.Second

var loopback = netip.AddrFrom4([4]byte{127, 0, 0, 1})

// Network is one way to make connections.
type Network struct {
	// Name names the network in a subtest.
	Name string
	// Transport is what a connection from Dial to Listen must get.
	Transport rdmanet.Transport
	// Host is a local address on which the transport works.
	Host netip.Addr

	Dial        func(ctx context.Context, network, address string) (net.Conn, error)
	Listen      func(network, address string) (net.Listener, error)
	TransportOf func(net.Conn) rdmanet.Transport
}

// Plain returns package net itself.
func Plain() Network {
	return Network{
		Name:        "net",
		Transport:   rdmanet.TCP,
		Host:        loopback,
		Dial:        new(net.Dialer).DialContext,
		Listen:      net.Listen,
		TransportOf: func(net.Conn) rdmanet.Transport { return rdmanet.TCP },
	}
}

// TCP returns rdmanet with only TCP allowed.
func TCP() Network {
	return New(loopback, Config(rdmanet.TCP))
}

// SharedMemory returns rdmanet on shared memory, or skips the test.
func SharedMemory(t testing.TB) Network {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("shared memory needs Linux")
	}
	return New(loopback, Config(rdmanet.SharedMemory))
}

// RDMA returns rdmanet on this host's RDMA device, or skips the test.
func RDMA(t testing.TB) Network {
	t.Helper()
	return New(lab.RequireRDMA(t), Config(rdmanet.RDMA))
}

// Config allows the given transport and TCP, with time limits that a busy
// machine does not reach by accident.
func Config(transport rdmanet.Transport) rdmanet.Config {
	config := rdmanet.Config{
		Transports:   []rdmanet.Transport{transport},
		SetupTimeout: 20 * time.Second,
		StallTimeout: 20 * time.Second,
	}
	if transport != rdmanet.TCP {
		config.Transports = append(config.Transports, rdmanet.TCP)
	}
	return config
}

// New returns rdmanet with the given configuration on both sides. Connections
// must get the first of config.Transports.
func New(host netip.Addr, config rdmanet.Config) Network {
	dialer := &rdmanet.Dialer{Config: config}
	listener := &rdmanet.ListenConfig{Config: config}
	return Network{
		Name:      config.Transports[0].String(),
		Transport: config.Transports[0],
		Host:      host,
		Dial:      dialer.DialContext,
		Listen: func(network, address string) (net.Listener, error) {
			return listener.Listen(context.Background(), network, address)
		},
		TransportOf: func(c net.Conn) rdmanet.Transport { return rdmanet.Inspect(c).Transport },
	}
}

// Listener listens on a free port of n.Host until the test ends.
func (n Network) Listener(t testing.TB) net.Listener {
	t.Helper()
	l, err := n.Listen("tcp", netip.AddrPortFrom(n.Host, 0).String())
	require.NoError(t, err)
	t.Cleanup(func() { _ = l.Close() })
	return l
}

// Pair returns the two ends of a connection on n.Transport, which are closed
// when the test ends. Their listener is closed already.
func (n Network) Pair(t testing.TB) (client, server rdmanet.Conn) {
	t.Helper()
	l := n.Listener(t)
	defer func() { require.NoError(t, l.Close()) }()
	return n.Connect(t, l)
}

// Connect dials l and accepts the connection, which must be on n.Transport.
// Both ends are closed when the test ends.
func (n Network) Connect(t testing.TB, l net.Listener) (client, server rdmanet.Conn) {
	t.Helper()
	dialed, err := n.Dial(t.Context(), "tcp", l.Addr().String())
	client = n.Adopt(t, dialed, err)
	accepted, err := l.Accept()
	return client, n.Adopt(t, accepted, err)
}

// Adopt takes the results of a Dial or an Accept, requires a connection on
// n.Transport, and closes it when the test ends.
func (n Network) Adopt(t testing.TB, c net.Conn, err error) rdmanet.Conn {
	t.Helper()
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	n.RequireTransport(t, c)
	conn, ok := c.(rdmanet.Conn)
	require.True(t, ok, "%T is not an rdmanet.Conn", c)
	return conn
}

// RequireTransport ends the test unless each connection is on n.Transport.
func (n Network) RequireTransport(t testing.TB, conns ...net.Conn) {
	t.Helper()
	for _, c := range conns {
		require.Equal(t, n.Transport.String(), n.TransportOf(c).String(), "reason: %v", rdmanet.Inspect(c).Reason)
	}
}
