package sock

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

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

func isOn(fd, level, name int) bool {
	v, err := unix.GetsockoptInt(fd, level, name)
	return err == nil && v != 0
}

// CheckDevice returns a reason if a socket is bound to a device.
func CheckDevice(raw syscall.RawConn) (err error) {
	closed := raw.Control(func(fd uintptr) {
		if name, _ := unix.GetsockoptString(int(fd), unix.SOL_SOCKET, unix.SO_BINDTODEVICE); name != "" {
			err = reason.New(reason.SocketOption, "the socket has SO_BINDTODEVICE, which a side door would get round")
		}
	})
	return cmp.Or(closed, err)
}

// BindingOf describes a listening socket, and returns a reason if it cannot have doors.
func BindingOf(addr net.Addr, raw syscall.RawConn) (b Binding, err error) {
	b.Addr, b.Namespace = AddrPort(addr), NamespaceOf(raw)
	_ = raw.Control(func(fd uintptr) {
		b.V6Only = isOn(int(fd), unix.IPPROTO_IPV6, unix.IPV6_V6ONLY)
		b.Shared = isOn(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT)
		b.Deferred = isOn(int(fd), unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT)
	})
	return b, CheckDevice(raw)
}

// Preparation returns what a Control function has done to a socket that is about to connect:
// the address that it is bound to, and whether fast open delays the connection until it has data.
func Preparation(raw syscall.RawConn) (bound netip.AddrPort, fastOpen bool) {
	_ = raw.Control(func(fd uintptr) {
		bound, fastOpen = boundAddr(int(fd)), isOn(int(fd), unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT)
	})
	return bound, fastOpen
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

// AwaitQueued reports whether a listener has a connection to accept within the limit. It has
// no use for the listener's deadline, and holds a thread meanwhile.
func AwaitQueued(l *net.TCPListener, limit time.Duration) (queued bool) {
	_ = control(l, func(fd int) {
		for until := time.Now().Add(limit); ; {
			left := unix.NsecToTimespec(max(0, time.Until(until).Nanoseconds()))
			n, err := unix.Ppoll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, &left, nil)
			if queued = n > 0; !errors.Is(err, unix.EINTR) {
				return
			}
		}
	})
	return queued
}
