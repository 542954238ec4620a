package shm

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/budget"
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

var errNoDoor = reason.New(reason.PlainPeer, "the peer offers no shared memory")

// doorName returns the abstract socket that stands for a TCP address. Like the
// address, it belongs to a network namespace and vanishes with its process.
func doorName(host string, port uint16) string {
	return "@rdmanet/" + host + "/" + strconv.Itoa(int(port))
}

// Dial tries the doors in the order in which the kernel tries listeners. It never waits.
func (t Transport) Dial(_ context.Context, door link.Address, _ wire.Intro, _ *settings.Settings) (*link.Session, error) {
	addr, port, wildcard := door.Remote.Addr(), door.Remote.Port(), anyIPv6
	if addr.Is4() {
		wildcard = anyIPv4
	}
	fd, err := connect(doorName(addr.String(), port), doorName(wildcard, port), doorName(anyIP, port))
	if err != nil {
		return nil, err
	}
	return adopt(fd, nil, t.Budget)
}

// connect returns a socket to the first of the names that has a listener. One socket
// serves them all, where net.DialUnix would make one for each on every dial to a plain server.
func connect(names ...string) (int, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	if err != nil {
		return 0, reason.Wrap(reason.SetupFailed, "making a socket", err)
	}
	for _, name := range names {
		if err = unix.Connect(fd, &unix.SockaddrUnix{Name: name}); !errors.Is(err, unix.ECONNREFUSED) {
			break
		}
	}
	switch {
	case err == nil:
		return fd, nil
	case errors.Is(err, unix.ECONNREFUSED):
		err = errNoDoor
	case errors.Is(err, unix.EAGAIN):
		err = reason.New(reason.Busy, "the queue at the door is full (net.core.somaxconn)")
	}
	_ = unix.Close(fd)
	return 0, err
}

// descriptors counts those that sessions and the doors of connections hold.
var descriptors atomic.Int64

// The share of the allowance that may be in use when one more is taken. Doors leave room
// for the sessions that come through them.
const (
	forSession = 1
	forDoor    = 2
)

// takeDescriptor keeps the library's own descriptors within 3% of the limit. Two of
// those are a listener's door and the lifeline watcher.
func takeDescriptor(divisor int64) error {
	var limit unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &limit)
	most := max(2, int64(min(limit.Cur, 1<<32))*3/100-2)
	if descriptors.Add(1) > most/divisor {
		descriptors.Add(-1)
		return reason.New(reason.Busy, fmt.Sprintf("%d peers on shared memory are all that %d open files allow", most, limit.Cur))
	}
	return nil
}

// Listen implements [link.Transport].
func (t Transport) Listen(b sock.Binding, _ *settings.Settings) (link.Door, error) {
	host := b.Addr.Addr().String()
	if host == anyIPv6 && !b.V6Only {
		host = anyIP
	}
	name := doorName(host, b.Addr.Port())
	return openDoor(b, t.Budget, func(d *door) (err error) {
		d.listener, err = net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: name})
		if errors.Is(err, syscall.EADDRINUSE) {
			return reason.Wrap(reason.Untrusted, "opening the door "+name, syscall.EADDRINUSE)
		} else if err != nil {
			return reason.Wrap(reason.SetupFailed, "opening the door", err)
		}
		return nil
	})
}

func openDoor(b sock.Binding, rings *budget.Budget, listen func(*door) error) (link.Door, error) {
	d := &door{budget: rings, port: b.Addr.Port()}
	if err := d.count(b); err != nil {
		return nil, err
	}
	if err := listen(d); err != nil {
		d.Close()
		return nil, err
	}
	return d, nil
}

type door struct {
	listener *net.UnixListener
	port     uint16
	budget   *budget.Budget
	counted  int64 // among descriptors

	// Of a door in a folder.
	files    []string
	identity []byte
	witness  *witness
}

// count takes one more descriptor from the allowance, if the door is a connection's.
func (d *door) count(b sock.Binding) error {
	if !b.ForConnection {
		return nil
	}
	err := takeDescriptor(forDoor)
	if err == nil {
		d.counted++
	}
	return err
}

func (d *door) Accept() (link.Request, error) {
	for {
		c, err := d.listener.AcceptUnix()
		if err == nil {
			return request{c, d}, nil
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

func (d *door) Close() {
	for _, name := range d.files {
		_ = os.Remove(name)
	}
	if d.listener != nil {
		_ = d.listener.Close()
	}
	if d.witness != nil {
		d.witness.close()
	}
	descriptors.Add(-d.counted)
}

type request struct {
	socket *net.UnixConn
	door   *door
}

func (request) Intro() wire.Intro { return wire.Intro{} }

func (request) From(netip.Addr, *settings.Settings) bool { return true }

func (r request) Accept(context.Context) (*link.Session, error) {
	if err := takeDescriptor(forSession); err != nil {
		r.Reject(reason.Busy)
		return nil, err
	}
	return newSession(r.socket, server, r.door.identity, r.door.budget), nil
}

func (r request) Reject(code reason.Code) {
	_, _ = r.socket.Write((&wire.Message{Kind: wire.Decline, Code: code}).Append(nil)) // a new socket has room
	_ = r.socket.Close()
}
