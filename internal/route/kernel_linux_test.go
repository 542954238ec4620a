package route_test

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
)

// host is a thread in a network namespace of its own, which ends with it.
type host struct {
	t     *testing.T
	calls chan func()
	tid   int
}

func newHost(t *testing.T) *host {
	if _, err := exec.LookPath("ip"); err != nil {
		t.Skip("needs iproute2")
	}
	h := &host{t: t, calls: make(chan func())}
	t.Cleanup(func() { close(h.calls) })
	go func() {
		runtime.LockOSThread()
		for call := range h.calls {
			call()
		}
	}()
	var err error
	h.do(func() { h.tid, err = unix.Gettid(), unix.Unshare(unix.CLONE_NEWNET) })
	if err != nil {
		t.Skipf("needs the right to make network namespaces: %v", err)
	}
	return h
}

func (h *host) do(f func()) {
	done := make(chan struct{})
	h.calls <- func() { defer close(done); f() }
	<-done
}

// ip runs commands of iproute2, separated by semicolons.
func (h *host) ip(commands string, flags ...string) {
	h.t.Helper()
	cmd := exec.Command("ip", append(flags, "-batch", "-")...)
	cmd.Stdin = strings.NewReader(strings.ReplaceAll(commands, ";", "\n") + "\n")
	var out []byte
	var err error
	h.do(func() { out, err = cmd.CombinedOutput() })
	if strings.Contains(string(out), "Unknown device type") {
		h.t.Skipf("the kernel lacks a kind of link: %s", commands)
	}
	require.NoError(h.t, err, "%s: %s", commands, out)
}

// cable joins two hosts, as 10.N.0.1 and 10.N.0.2, and fd00:N::1 and fd00:N::2.
func cable(n int, a, b *host) {
	a.ip(fmt.Sprintf("link add eth%[1]d mtu 4200 type veth peer name eth%[1]d mtu 4200 netns %[2]d", n, b.tid))
	for i, h := range []*host{a, b} {
		h.ip(fmt.Sprintf("link set lo up; link set eth%[1]d addrgenmode none; link set eth%[1]d up;"+
			"address add 10.%[1]d.0.%[2]d/24 dev eth%[1]d; address add fd00:%[1]d::%[2]d/64 dev eth%[1]d nodad;"+
			"address add fe80::%[2]d/64 dev eth%[1]d nodad", n, i+1))
		h.set(fmt.Sprintf("ipv4/conf/eth%d/rp_filter", n), "0")
		h.set("ipv4/conf/all/rp_filter", "0")
	}
}

func (h *host) set(name, value string) {
	var err error
	h.do(func() { err = os.WriteFile("/proc/sys/net/"+name, []byte(value), 0) })
	require.NoError(h.t, err)
}

type option func(fd int) error

func number(level, name, value int) option {
	return func(fd int) error { return unix.SetsockoptInt(fd, level, name, value) }
}

func (o option) control(_, _ string, raw syscall.RawConn) (err error) {
	if o == nil {
		return nil
	}
	controlErr := raw.Control(func(fd uintptr) { err = o(int(fd)) })
	return cmp.Or(controlErr, err)
}

func connect(t *testing.T, client, server *host, address string, o option) (dialed, accepted *net.TCPConn) {
	t.Helper()
	var l net.Listener
	var c net.Conn
	var err error
	server.do(func() { l, err = net.Listen("tcp", address) })
	require.NoError(t, err)
	defer l.Close()
	client.do(func() {
		c, err = (&net.Dialer{Control: o.control, Timeout: time.Minute}).Dial("tcp", l.Addr().String())
	})
	require.NoError(t, err)
	t.Cleanup(func() { _ = c.Close() })
	a, err := l.Accept()
	require.NoError(t, err)
	t.Cleanup(func() { _ = a.Close() })
	return c.(*net.TCPConn), a.(*net.TCPConn)
}

// check returns the verdict on an RDMA path between the connection's own addresses.
func (h *host) check(c *net.TCPConn) reason.Code {
	ends, s := sock.Ends(c), settings.Default()
	var why *reason.Error
	h.do(func() {
		why = route.Check(c, ends.Remote, route.Path{Local: ends.Local.Addr(), Remote: ends.Remote.Addr()}, &s)
	})
	if why == nil {
		return ""
	}
	h.t.Log(why.Cause)
	return why.Code
}

func TestCheckSeesWhatTheKernelDoes(t *testing.T) {
	const (
		v4, v6        = "10.0.0.2:7000", "[fd00::2]:7000"
		other, tunnel = reason.OtherRoute, reason.Tunnel
		aside         = "route add 10.0.0.2 via 10.1.0.2 src 10.0.0.1 table 9; rule add table 9 "
		aside6        = "route add fd00::2 via fd00:1::2 src fd00::1 table 9; rule add table 9 "
		vxlan         = "link add vx up type vxlan id 1 dstport 4789 remote 10.1.0.%d; route add 10.0.0.%[1]d dev vx src 10.0.0.%d"
	)
	marked := number(unix.SOL_SOCKET, unix.SO_MARK, 7)
	for _, c := range []struct {
		name, address      string
		client, server     string // commands
		option             option
		onClient, onServer reason.Code
	}{
		{name: "IPv4", address: v4},
		{name: "IPv6", address: v6},
		{name: "a mark without a rule", address: v4, option: marked},
		{name: "a rule without a mark", address: v4, client: aside + "fwmark 7"},
		{name: "mark", address: v4, client: aside + "fwmark 7", option: marked, onClient: other, onServer: other},
		{name: "mark on IPv6", address: v6, client: aside6 + "fwmark 7", option: marked, onClient: other, onServer: other},
		{name: "source", address: v4, client: aside + "from 10.0.0.1", onClient: other, onServer: other},
		{name: "port", address: v4, client: aside + "dport 7000", onClient: other, onServer: other},
		{name: "another port", address: v4, client: aside + "dport 7001"},
		{name: "protocol on IPv6", address: v6, client: aside6 + "ipproto tcp", onClient: other, onServer: other},
		{
			name: "the socket's owner", address: v4, client: aside + "uidrange 1000-1000",
			option: func(fd int) error { return unix.Fchown(fd, 1000, 1000) }, onClient: other, onServer: other,
		},
		{
			name: "type of service", address: v4, client: aside + "tos 0x10",
			option: number(unix.IPPROTO_IP, unix.IP_TOS, 0x10), onClient: other, onServer: other,
		},
		{
			name: "the server's port", address: v4, onServer: other,
			server: "route add 10.0.0.1 via 10.1.0.1 table 9; rule add sport 7000 table 9",
		},
		{
			name: "another router for TCP alone", address: v4, onClient: other, server: "address add 10.0.0.3/24 dev eth0",
			client: "route add 10.0.0.2 via 10.0.0.3 table 9; rule add ipproto tcp table 9",
		},
		{
			name: "one router for all", address: v4, server: "address add 10.0.0.3/24 dev eth0",
			client: "route add 10.0.0.2 via 10.0.0.3",
		},
		{
			name: "several hops", address: v4,
			client: "route add 10.0.0.2 src 10.0.0.1 nexthop via 10.1.0.2 weight 200 nexthop dev eth0",
			server: "route add 10.0.0.1 src 10.0.0.2 nexthop via 10.1.0.1 weight 200 nexthop dev eth0",
		},
		{name: "bound device", address: v4, option: func(fd int) error { return unix.BindToDevice(fd, "eth0") }, onClient: other},
		{
			name: "IP options", address: v4, onClient: other,
			option: func(fd int) error {
				return unix.SetsockoptString(fd, unix.IPPROTO_IP, unix.IP_OPTIONS, "\x01\x01\x01\x01")
			},
		},
		{name: "VXLAN", address: v4, client: fmt.Sprintf(vxlan, 2, 1), server: fmt.Sprintf(vxlan, 1, 2), onClient: tunnel, onServer: tunnel},
		{name: "a route's MTU", address: v4, client: "route add 10.0.0.2 dev eth0 mtu 1400"},
		{name: "a route's MTU on IPv6", address: v6, server: "route add fd00::1 dev eth0 mtu lock 1400"},
		{name: "a fixed MSS", address: v4, option: number(unix.IPPROTO_TCP, unix.TCP_MAXSEG, 1000)},
		{
			name: "a fixed MSS beside a wider link", address: v4, client: "link set eth1 mtu 9000",
			option: number(unix.IPPROTO_TCP, unix.TCP_MAXSEG, 1000), onClient: reason.RouteUnknown,
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			client, server := newHost(t), newHost(t)
			cable(0, client, server)
			cable(1, client, server)
			family := map[string]string{v4: "-4", v6: "-6"}[c.address]
			client.ip(c.client, family)
			server.ip(c.server, family)
			dialed, accepted := connect(t, client, server, c.address, c.option)
			assert.Equal(t, c.onClient, client.check(dialed), "client")
			assert.Equal(t, c.onServer, server.check(accepted), "server")
		})
	}
}

func TestLearntPathMTUIsNotTakenForIPsec(t *testing.T) {
	client, router, server := newHost(t), newHost(t), newHost(t)
	cable(0, client, router)
	cable(1, router, server)
	router.set("ipv4/ip_forward", "1")
	router.ip("route add 10.1.0.2 dev eth1 mtu lock 1500")
	client.ip("route add default via 10.0.0.2")
	server.ip("route add default via 10.1.0.1")
	idle, _ := connect(t, client, server, "10.1.0.2:7000", nil)
	require.Empty(t, client.check(idle))

	busy, sink := connect(t, client, server, "10.1.0.2:7001", nil)
	require.NoError(t, sink.SetDeadline(time.Now().Add(time.Minute)))
	_, err := busy.Write(make([]byte, 8000))
	require.NoError(t, err)
	_, err = io.ReadFull(sink, make([]byte, 8000))
	require.NoError(t, err)
	var way sock.Way
	client.do(func() { way, err = sock.LookUp(sock.Flow{To: netip.MustParseAddrPort("10.1.0.2:0")}) })
	require.NoError(t, err)
	require.Equal(t, 1500, way.MTU)

	assert.Equal(t, reason.RouteUnknown, client.check(idle))
	assert.Equal(t, reason.RouteUnknown, client.check(busy))
	// Kernels differ in whether a new socket's MSS follows a learnt MTU.
	fresh, _ := connect(t, client, server, "10.1.0.2:7002", nil)
	assert.Contains(t, []reason.Code{"", reason.RouteUnknown}, client.check(fresh))
}

func TestCheckThatCannotBeMadeRefuses(t *testing.T) {
	client, server, stranger := newHost(t), newHost(t), newHost(t)
	cable(0, client, server)
	dialed, _ := connect(t, client, server, "10.0.0.2:7000", nil)
	assert.Equal(t, reason.RouteUnknown, stranger.check(dialed), "a socket from another namespace")
}
