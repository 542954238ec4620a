package sock

import (
	"cmp"
	"errors"
	"net"
	"net/netip"
	"syscall"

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

// BindingOf returns a listener's address, or a reason why it cannot have doors.
func BindingOf(l *net.TCPListener) (b Binding, err error) {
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
