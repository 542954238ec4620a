package shm

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
)

// The hosts in the names of wildcard doors.
const (
	anyIPv4 = "0.0.0.0"
	anyIPv6 = "::"
	anyIP   = "*"
)

var (
	errNotLocal = reason.New(reason.NoRoute, "the address is not on this host")
	errNoDoor   = reason.New(reason.PlainPeer, "the server offers no shared memory")
)

// doorName returns the abstract socket that stands for a TCP address. Like the
// address, it belongs to a network namespace and vanishes with its process.
func doorName(host string, port uint16) *unix.SockaddrUnix {
	return &unix.SockaddrUnix{Name: "@rdmanet/" + host + "/" + strconv.Itoa(int(port))}
}

func newSocket() (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return fd, os.NewSyscallError("socket", err)
}

// Knock tries the doors in the order in which the kernel tries listeners.
func (Fabric) Knock(_ context.Context, t fabric.Target, s *settings.Settings) (fabric.Session, error) {
	if !t.Local {
		return nil, errNotLocal
	}
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	if err := connect(fd, t.Addr); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return newSession(fd, dialer, s), nil
}

func connect(fd int, addr netip.AddrPort) error {
	wildcard := anyIPv6
	if addr.Addr().Is4() {
		wildcard = anyIPv4
	}
	for _, host := range [...]string{addr.Addr().String(), wildcard, anyIP} {
		switch err := unix.Connect(fd, doorName(host, addr.Port())); {
		case errors.Is(err, unix.ECONNREFUSED):
		case errors.Is(err, unix.EAGAIN):
			return reason.New(reason.Busy, "the queue at the server's door is full (net.core.somaxconn)")
		default:
			return os.NewSyscallError("connect", err)
		}
	}
	return errNoDoor
}

// Open implements [fabric.Fabric].
func (Fabric) Open(b fabric.Binding, s *settings.Settings) (fabric.Door, error) {
	host := b.Addr.Addr().String()
	if host == anyIPv6 && !b.V6Only {
		host = anyIP
	}
	fd, err := newSocket()
	if err != nil {
		return nil, err
	}
	name := doorName(host, b.Addr.Port())
	if err = unix.Bind(fd, name); err == nil {
		err = unix.Listen(fd, 1<<16) // the kernel cuts it down to somaxconn
	}
	if err != nil {
		_ = unix.Close(fd)
		code := reason.SetupFailed
		if errors.Is(err, unix.EADDRINUSE) {
			code = reason.Untrusted
		}
		return nil, reason.Wrap(code, "opening the door "+name.Name, err)
	}
	file, raw := adopt(fd)
	return &door{file: file, raw: raw, settings: s}, nil
}

// adopt hands a non-blocking descriptor to Go's poller. The file owns it.
func adopt(fd int) (*os.File, syscall.RawConn) {
	file := os.NewFile(uintptr(fd), "door")
	raw, _ := file.SyscallConn() // fails for a nil file only
	return file, raw
}

type door struct {
	file     *os.File
	raw      syscall.RawConn
	settings *settings.Settings
}

func (d *door) Accept() (fabric.Session, error) {
	for {
		var fd int
		var err error
		if closed := d.raw.Read(func(door uintptr) bool {
			fd, _, err = unix.Accept4(int(door), unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK)
			return !errors.Is(err, unix.EAGAIN)
		}); closed != nil {
			return nil, closed
		}
		if err == nil {
			return newSession(fd, listener, d.settings), nil
		}
		// Out of descriptors or memory. Letting go of the name would invite
		// another user to take it.
		time.Sleep(10 * time.Millisecond)
	}
}

func (d *door) Close() { _ = d.file.Close() }
