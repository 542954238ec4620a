package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
)

// The hosts in the names of wildcard doors.
const (
	anyIPv4 = "0.0.0.0"
	anyIPv6 = "::"
	anyIP   = "*"
)

var errNoDoor = reason.New(reason.PlainPeer, "the server offers no shared memory")

// doorName returns the abstract socket that stands for a TCP address. Like the
// address, it belongs to a network namespace and vanishes with its process.
func doorName(host string, port uint16) *net.UnixAddr {
	return &net.UnixAddr{Net: "unix", Name: "@rdmanet/" + host + "/" + strconv.Itoa(int(port))}
}

// Dial tries the doors in the order in which the kernel tries listeners. It never waits.
func (Transport) Dial(_ context.Context, door link.Address, _ wire.Intro, _ *settings.Settings) (*link.Session, error) {
	addr, wildcard := door.Remote, anyIPv6
	if addr.Addr().Is4() {
		wildcard = anyIPv4
	}
	// One socket serves all three names, where net.DialUnix would make one for each
	// on every dial to a plain server.
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return nil, reason.Wrap(reason.SetupFailed, "making a socket", err)
	}
	for _, host := range [...]string{addr.Addr().String(), wildcard, anyIP} {
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: doorName(host, addr.Port()).Name}); !errors.Is(err, unix.ECONNREFUSED) {
			break
		}
	}
	switch {
	case err == nil:
		return adopt(fd)
	case errors.Is(err, unix.ECONNREFUSED):
		err = errNoDoor
	case errors.Is(err, unix.EAGAIN):
		err = reason.New(reason.Busy, "the queue at the server's door is full (net.core.somaxconn)")
	}
	_ = unix.Close(fd)
	return nil, err
}

// sessions counts the descriptors that sessions hold.
var sessions atomic.Int64

// takeDescriptor keeps the library's own descriptors within 3% of the limit. Two of
// those are a door's and the lifeline watcher's.
func takeDescriptor() error {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	most := max(2, int64(min(limit.Cur, 1<<32))*3/100-2)
	if sessions.Add(1) > most {
		sessions.Add(-1)
		return reason.New(reason.Busy, fmt.Sprintf("%d peers on shared memory are all that %d open files allow", most, limit.Cur))
	}
	return nil
}

// Listen implements [link.Transport].
func (Transport) Listen(b sock.Binding, _ *settings.Settings) (link.Door, error) {
	host := b.Addr.Addr().String()
	if host == anyIPv6 && !b.V6Only {
		host = anyIP
	}
	name := doorName(host, b.Addr.Port())
	l, err := net.ListenUnix("unix", name)
	if errors.Is(err, syscall.EADDRINUSE) {
		return nil, reason.Wrap(reason.Untrusted, "opening the door "+name.Name, syscall.EADDRINUSE)
	}
	if err != nil {
		return nil, reason.Wrap(reason.SetupFailed, "opening the door", err)
	}
	return &door{listener: l, port: b.Addr.Port()}, nil
}

type door struct {
	listener *net.UnixListener
	port     uint16
}

func (d *door) Accept() (link.Request, error) {
	for {
		c, err := d.listener.AcceptUnix()
		if err == nil {
			return request{c}, nil
		}
		if errors.Is(err, net.ErrClosed) {
			return nil, err
		}
		// Out of descriptors or memory. Letting go of the name would invite
		// another user to take it.
		time.Sleep(10 * time.Millisecond)
	}
}

func (d *door) Port() uint16 { return d.port }

func (d *door) Close() { _ = d.listener.Close() }

type request struct{ socket *net.UnixConn }

func (request) Intro() wire.Intro { return wire.Intro{} }

func (request) From(netip.Addr, *settings.Settings) bool { return true }

func (r request) Accept(context.Context) (*link.Session, error) {
	if err := takeDescriptor(); err != nil {
		r.Reject(reason.Busy)
		return nil, err
	}
	return newSession(r.socket, server), nil
}

func (r request) Reject(code reason.Code) {
	_, _ = r.socket.Write((&wire.Message{Kind: wire.Decline, Code: code}).Append(nil)) // a new socket has room
	_ = r.socket.Close()
}
