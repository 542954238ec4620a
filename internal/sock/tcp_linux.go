package sock

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
)

// Unsupported is why this system has no doors: on Linux, nil.
var Unsupported *reason.Error

func control(c syscall.Conn, f func(fd int)) error {
	raw, err := c.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { f(int(fd)) })
}

type option struct {
	level, name int
	text        string
}

// refuse returns a reason if one of the options is set, or SO_BINDTODEVICE.
func refuse(fd int, options ...option) error {
	for _, o := range options {
		if v, err := unix.GetsockoptInt(fd, o.level, o.name); err == nil && v != 0 {
			return reason.New(reason.SocketOption, "the socket has "+o.text)
		}
	}
	if name, err := unix.GetsockoptString(fd, unix.SOL_SOCKET, unix.SO_BINDTODEVICE); err == nil && name != "" {
		return reason.New(reason.SocketOption, "the socket has SO_BINDTODEVICE, which a side door would get round")
	}
	return nil
}

// Binding returns a listener's address, or a reason why it cannot have doors.
func Binding(l *net.TCPListener) (b fabric.Binding, err error) {
	b.Addr = AddrPort(l.Addr())
	controlErr := control(l, func(fd int) {
		v6Only, _ := unix.GetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
		b.V6Only = v6Only != 0
		err = refuse(fd,
			option{unix.SOL_SOCKET, unix.SO_REUSEPORT, "SO_REUSEPORT, so a connection may go to another listener"},
			option{unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, "TCP_DEFER_ACCEPT, which hides a connection until it has data"})
	})
	return b, cmp.Or(controlErr, err)
}

// CheckDialer returns a reason if options on a socket that is about to connect
// rule out a faster transport.
func CheckDialer(raw syscall.RawConn) (err error) {
	controlErr := raw.Control(func(fd uintptr) {
		err = refuse(int(fd),
			option{unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, "TCP_FASTOPEN_CONNECT, which delays the connection until it has data"})
		if err != nil {
			return
		}
		// IP_BIND_ADDRESS_NO_PORT binds an address and leaves the port open.
		if bound := boundAddr(int(fd)); bound.Port() != 0 || !bound.Addr().IsUnspecified() {
			err = reason.New(reason.SocketOption, "the socket was bound by a Control function")
		}
	})
	return cmp.Or(controlErr, err)
}

// Bind binds a socket and returns the address that it got.
func Bind(raw syscall.RawConn, addr netip.AddrPort) (bound netip.AddrPort, err error) {
	var sa unix.Sockaddr = &unix.SockaddrInet6{Addr: addr.Addr().As16(), Port: int(addr.Port())}
	if addr.Addr().Is4() {
		sa = &unix.SockaddrInet4{Addr: addr.Addr().As4(), Port: int(addr.Port())}
	}
	controlErr := raw.Control(func(fd uintptr) {
		if err = os.NewSyscallError("bind", unix.Bind(int(fd), sa)); err == nil {
			bound = boundAddr(int(fd))
		}
	})
	return bound, cmp.Or(controlErr, err)
}

// ResetOnClose is SetLinger(0) for a socket that is not yet a connection.
func ResetOnClose(raw syscall.RawConn) (undo func()) {
	set := func(l *unix.Linger) {
		_ = raw.Control(func(fd uintptr) { _ = unix.SetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER, l) })
	}
	old := new(unix.Linger)
	_ = raw.Control(func(fd uintptr) {
		if l, err := unix.GetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER); err == nil {
			old = l
		}
	})
	set(&unix.Linger{Onoff: 1})
	return func() { set(old) }
}

func boundAddr(fd int) netip.AddrPort {
	sa, _ := unix.Getsockname(fd)
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return netip.AddrPort{}
}

// Peek waits until more than have bytes can be read, and copies them to buf
// without consuming them.
func Peek(c *net.TCPConn, buf []byte, have int) (n int, err error) {
	raw, err := c.SyscallConn()
	if err != nil {
		return have, err
	}
	readErr := raw.Read(func(fd uintptr) bool {
		n, _, err = unix.Recvfrom(int(fd), buf, unix.MSG_PEEK|unix.MSG_DONTWAIT)
		return !errors.Is(err, unix.EAGAIN) && (err != nil || n == 0 || n > have)
	})
	if err = cmp.Or(readErr, os.NewSyscallError("recvfrom", err)); err == nil && n == 0 {
		err = io.EOF
	}
	return max(n, have), err
}

// Discard throws away some of what waits to be read, without blocking.
func Discard(c *net.TCPConn) {
	_ = control(c, func(fd int) {
		buf := make([]byte, 64<<10)
		for range 256 {
			if n, err := unix.Read(fd, buf); n <= 0 || err != nil {
				return
			}
		}
	})
}

// AwaitInput waits until a read from c would not block, and reports whether it
// got that far. If not, c has failed or cannot be waited for.
func AwaitInput(c syscall.Conn) bool {
	raw, err := c.SyscallConn()
	return err == nil && raw.Read(readable) == nil
}

func readable(fd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return n != 0
		}
	}
}

// HealthOf reports on a connection. One that has been closed here is Closed.
func HealthOf(c *net.TCPConn) Health {
	h := Health{Closed: true}
	_ = control(c, func(fd int) {
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		if err != nil || info.State == unix.BPF_TCP_CLOSE {
			return
		}
		h.Closed = false
		h.Unacked, _ = unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		if info.Retransmits > 1 || info.Probes > 1 {
			h.Silence = time.Duration(info.Last_ack_recv) * time.Millisecond
		}
		get := func(level, name int) time.Duration {
			v, _ := unix.GetsockoptInt(fd, level, name)
			return time.Duration(v)
		}
		if get(unix.SOL_SOCKET, unix.SO_KEEPALIVE) != 0 {
			probes := get(unix.IPPROTO_TCP, unix.TCP_KEEPCNT) * get(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL)
			h.KeepAlive = (get(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE) + probes) * time.Second
		}
	})
	return h
}

// EphemeralPorts returns how many ports the kernel picks source ports from.
func EphemeralPorts() int {
	low, high := 32768, 60999
	if text, err := os.ReadFile("/proc/sys/net/ipv4/ip_local_port_range"); err == nil {
		_, _ = fmt.Sscan(string(text), &low, &high)
	}
	return high - low + 1
}
