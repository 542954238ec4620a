package integration

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// A route is a network whose far end is another process, on the host peer.
type route struct {
	testnet.Network
	here, peer lab.Host
}

func loopbackRoute(n testnet.Network) route {
	return route{n, lab.Loopback(), lab.Loopback()}
}

func rdmaRoute(t *testing.T) route {
	t.Helper()
	here, peer := lab.RDMAHosts(t)
	return route{testnet.RDMA(t), here, peer}
}

// A scenario is a test with one end in another process.
type scenario func(*testing.T, route)

func (r route) run(t *testing.T, scenarios ...scenario) {
	t.Helper()
	for _, play := range scenarios {
		t.Run(nameOf(play), func(t *testing.T) {
			leak.Check(t)
			play(t, r)
		})
	}
}

const (
	// plainPeer names a route on which only the other process uses rdmanet.
	plainPeer = "plain-peer"
	// hasty before a transport's name gives the other process a stall timeout of hastyStall.
	hasty      = "hasty-"
	hastyStall = 2 * time.Second
)

// networkNamed rebuilds a route's network in another process.
func networkNamed(name string) testnet.Network {
	switch shm := testnet.New(netip.Addr{}, testnet.Config(rdmanet.SharedMemory)); name {
	case plainPeer:
		shm.Transport = rdmanet.TCP
		return shm
	case background:
		return inBackground(shm).Network
	}
	for _, transport := range []rdmanet.Transport{rdmanet.TCP, rdmanet.SharedMemory, rdmanet.RDMA} {
		switch config := testnet.Config(transport); name {
		case transport.String():
			return testnet.New(netip.Addr{}, config)
		case hasty + transport.String():
			config.StallTimeout = hastyStall
			return testnet.New(netip.Addr{}, config)
		}
	}
	return testnet.Plain()
}

// listenAndTell listens on a free port of host and prints the address.
func listenAndTell(n testnet.Network, host string) (net.Listener, error) {
	l, err := n.Listen("tcp", net.JoinHostPort(host, "0"))
	if err == nil {
		fmt.Println(l.Addr())
	}
	return l, err
}

// A service is what a server process does with its listener.
type service func(net.Listener) error

var services = []service{serveEcho, serveBulk, serveGreeting, serveInterop, serveHTTP, serveHTTPS, serveYamux}

func serveEcho(l net.Listener) error { return serveEach(l, echo) }

// serveRole runs a service. Its arguments are the service, the network and the
// host. It prints its address, and answers each line of input with a summary.
func serveRole(args []string) error {
	l, err := listenAndTell(networkNamed(args[1]), args[2])
	if err != nil {
		return err
	}
	var conns connLog
	go func() {
		for input := bufio.NewScanner(os.Stdin); input.Scan(); {
			fmt.Println(conns.summary())
		}
	}()
	for _, serve := range services {
		if nameOf(serve) == args[0] {
			return serve(loggingListener{l, &conns})
		}
	}
	return fmt.Errorf("no service is named %q", args[0])
}

// connLog remembers the connections that one side has made.
type connLog struct {
	mu    sync.Mutex
	count int
	last  net.Conn
}

func (l *connLog) note(c net.Conn, err error) (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if err == nil {
		l.count++
		l.last = c
	}
	return c, err
}

// summary gives the number of connections and the last one's transport.
func (l *connLog) summary() string {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.last == nil {
		return "no connection"
	}
	info := rdmanet.Inspect(l.last)
	return fmt.Sprintf("%d on %v (%v)", l.count, info.Transport, info.Reason)
}

type loggingListener struct {
	net.Listener
	log *connLog
}

func (l loggingListener) Accept() (net.Conn, error) { return l.log.note(l.Listener.Accept()) }

// remote is a server in another process.
type remote struct {
	*lab.Process
	route   route
	address string
	dialed  connLog
}

// serve starts a server on the peer host that lasts until the test ends.
func (r route) serve(t *testing.T, s service) *remote {
	t.Helper()
	p := r.peer.Start(t, "serve", lab.Options{Args: []string{nameOf(s), r.Name, r.peer.Addr().String()}})
	return &remote{Process: p, route: r, address: p.Line(t)}
}

func (s *remote) dialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return s.dialed.note(s.route.Dial(ctx, network, address))
}

// dial returns a connection to the server on the route's transport.
func (s *remote) dial(t *testing.T) rdmanet.Conn {
	t.Helper()
	dialed, err := s.dialContext(t.Context(), "tcp", s.address)
	c := s.route.Adopt(t, dialed, err)
	closeIfStuck(t, c)
	return c
}

// requireAccepted requires that the server has accepted count connections, and
// that the last one is on the given transport.
func (s *remote) requireAccepted(t *testing.T, count int, transport rdmanet.Transport) {
	t.Helper()
	s.Send(t, "")
	require.Regexp(t, fmt.Sprintf("^%d on %v ", count, transport), s.Line(t), "the server's connections")
}

// requireOneConn requires that both ends have made one connection, and that it
// is on the route's transport now.
func (s *remote) requireOneConn(t *testing.T) {
	t.Helper()
	require.Regexp(t, fmt.Sprintf("^1 on %v ", s.route.Transport), s.dialed.summary(), "the client's connections")
	s.requireAccepted(t, 1, s.route.Transport)
}

// probeRole dials an echo server each time that it reads an address, with the
// set-up time limit given as its argument. It prints the transport, the reason's
// code and whether the dial waited that limit out, then "echoed".
//
// A process remembers the destinations that did not answer. Dialing those from a
// process of their own keeps the memory away from other tests.
func probeRole(args []string) error {
	limit, err := time.ParseDuration(args[0])
	if err != nil {
		return err
	}
	dialer := rdmanet.Dialer{Config: rdmanet.Config{SetupTimeout: limit}}
	payload := testnet.Payload{Seed: 30, Size: 20 * kib}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		begin := time.Now()
		c, err := dialer.Dial("tcp", input.Text())
		if err != nil {
			return err
		}
		info := rdmanet.Inspect(c)
		fmt.Printf("%v %v waited=%t\n", info.Transport, info.Code, time.Since(begin) >= limit)
		if err := errors.Join(duplex(c, payload, payload), c.Close()); err != nil {
			return err
		}
		fmt.Println("echoed")
	}
	return nil
}

// probe starts probeRole on this host, allowed the route's transport and TCP.
func (r route) probe(t *testing.T, limit time.Duration) *lab.Process {
	t.Helper()
	return r.here.Start(t, "probe", lab.Options{
		Args: []string{limit.String()},
		Env:  []string{"RDMANET_TRANSPORTS=tcp," + r.Transport.String()},
	})
}
