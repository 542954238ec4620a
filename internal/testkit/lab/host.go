package lab

import (
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab/agent"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

// Host is a machine that a test can start processes on.
type Host struct {
	addr, addr6, plain netip.Addr
	guest              site.Guest // 0 unless this Host stands for a guest
}

// Loopback returns this machine, at 127.0.0.1 and ::1.
func Loopback() Host {
	addr := netip.AddrFrom4([4]byte{127, 0, 0, 1})
	return Host{addr: addr, addr6: netip.IPv6Loopback(), plain: addr}
}

func guestHost(g site.Guest) Host {
	return Host{addr: g.Prefix().Addr(), addr6: g.Prefix6().Addr(), plain: g.PlainPrefix().Addr(), guest: g}
}

// RequireRDMA returns this host's address on an RDMA device. Without one it
// skips the test, or fails it if RDMALAB_REQUIRED is set.
func RequireRDMA(t testing.TB) netip.Addr {
	t.Helper()
	if g := site.Current(); g != 0 {
		return g.Prefix().Addr()
	}
	addr, err := site.DeviceAddr()
	if err != nil && os.Getenv(site.EnvRequired) == "" {
		t.Skipf("needs an RDMA device (make test provides one): %v", err)
	}
	require.NoError(t, err, "looking for an RDMA device")
	return addr
}

// RDMAHosts returns the host that the test runs on and one that it reaches by
// RDMA: the other guest if there is one, and otherwise this host again. It
// skips as [RequireRDMA] does.
func RDMAHosts(t testing.TB) (here, peer Host) {
	t.Helper()
	addr := RequireRDMA(t)
	switch g := site.Current(); {
	case site.HasPeer():
		return guestHost(g), guestHost(g.Peer())
	case g != 0:
		return guestHost(g), guestHost(g)
	default:
		return Host{addr: addr}, Host{addr: addr}
	}
}

// Guests returns the guest that the test runs in and the other one, for tests
// that break things. It skips the test outside the two-guest lab.
func Guests(t testing.TB) (here, peer Host) {
	t.Helper()
	if !site.HasPeer() {
		t.Skip(site.NeedsTwoGuests)
	}
	return RDMAHosts(t)
}

// Addr returns the host's IPv4 address: on the RDMA device, unless the host is
// [Loopback].
func (h Host) Addr() netip.Addr { return h.addr }

// Addr6 returns an IPv6 address on the same interface as Addr. It is valid for
// guests and for [Loopback].
func (h Host) Addr6() netip.Addr { return h.addr6 }

// PlainAddr returns an address on a network without an RDMA device. It is
// valid for guests and for [Loopback].
func (h Host) PlainAddr() netip.Addr { return h.plain }

// Options say how to start a process. The zero value works.
type Options struct {
	// Args are the role's arguments, or follow the argv given to Exec.
	Args []string
	// Env holds KEY=value pairs to add to the environment.
	Env []string
	// User is the uid and gid to run as, if not 0. It takes root on Linux;
	// elsewhere the test is skipped.
	User int
	// Memlock is RLIMIT_MEMLOCK in bytes, if not 0, and binds root too. It
	// takes Linux; elsewhere the test is skipped.
	Memlock uint64
	// Namespace is the network namespace to run in, from [Host.AddNamespace].
	Namespace string
	// Under is a command that is given the process's to run, such as strace.
	Under []string
	// Timeout bounds each call of Line and Wait. The default is a minute, and
	// four under emulation.
	Timeout time.Duration
}

// Start runs this test binary on the host, in a role that was given to [Main].
func (h Host) Start(t testing.TB, role string, o Options) *Process {
	t.Helper()
	self, err := os.Executable()
	require.NoError(t, err)
	o.Env = append([]string{envRole + "=" + role}, o.Env...)
	return h.start(t, "role "+role, o, []string{self})
}

// Exec runs a program on the host, in the test's directory.
func (h Host) Exec(t testing.TB, o Options, argv ...string) *Process {
	t.Helper()
	return h.start(t, strings.Join(argv, " "), o, argv)
}

// Run runs a shell command on the host, requires it to succeed, and returns
// its standard output without the final newline.
func (h Host) Run(t testing.TB, command string) string {
	t.Helper()
	p := h.start(t, command, Options{}, []string{"sh", "-ec", command})
	p.CloseInput()
	require.NoError(t, p.Wait(t), "%s", p.name)
	return strings.TrimSuffix(p.Output(), "\n")
}

func (h Host) start(t testing.TB, name string, o Options, argv []string) *Process {
	t.Helper()
	if (o.User != 0 || o.Memlock != 0) && runtime.GOOS != "linux" {
		t.Skip("setting a user or a memlock limit needs Linux")
	}
	if o.User != 0 && os.Geteuid() != 0 {
		t.Skip("running as another user needs root")
	}
	if argv = slices.Concat(o.Under, argv); o.Namespace != "" {
		argv = append([]string{"ip", "netns", "exec", o.Namespace}, argv...)
	}
	dir, err := os.Getwd()
	require.NoError(t, err)
	if o.Timeout == 0 {
		o.Timeout = scaled(time.Minute)
	}
	// The race detector's pause at exit would hide what a prompt exit loses.
	race := strings.TrimSpace("GORACE=atexit_sleep_ms=0 " + os.Getenv("GORACE"))
	p := startProcess(t, h.dialAgent(t), name+" on "+h.addr.String(), o.Timeout, agent.Command{
		Argv:    slices.Concat(argv, o.Args),
		Env:     append([]string{race}, o.Env...),
		Dir:     dir,
		User:    o.User,
		Memlock: o.Memlock,
	})
	running.Store(p, h.guest)
	t.Cleanup(func() { running.Delete(p) })
	return p
}

func (h Host) dialAgent(t testing.TB) net.Conn {
	t.Helper()
	if h.guest == 0 || h.guest == site.Current() {
		return agent.Local()
	}
	stream, err := net.Dial("unix", site.PeerSocket)
	require.NoError(t, err, "reaching the other guest")
	return stream
}
