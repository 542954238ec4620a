package shm

import (
	"errors"
	"net/netip"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/reason"
)

// Networks that share a folder can have the same addresses, so a door's name does not show
// that the address leads to its holder. Nothing in a stream does either, since two may
// have the same ports and the same bytes.
//
// So a door in a folder has a witness: a TCP port in the holder's network, which listens and
// never accepts. A caller connects to it before it makes a session. A reset shows that the
// address leads to another network.

// witnessWait is how long a firewall's silence holds a session up. Within a host the
// answer is there as a rule when connect returns.
const witnessWait = 10 * time.Millisecond

var errOtherNetwork = reason.New(reason.NotSeen, "the door is of another network with the same address, or a firewall resets connections to its other ports")

func tcpSocket(a netip.AddrPort) (fd int, address unix.Sockaddr, err error) {
	family := unix.AF_INET6
	if address = (&unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}); a.Addr().Is4() {
		family, address = unix.AF_INET, &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	fd, err = unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_CLOEXEC|unix.SOCK_NONBLOCK, 0)
	return fd, address, err
}

// witness is a listening socket.
type witness struct {
	fd   int
	port uint16
}

func openWitness(on netip.Addr) (*witness, error) {
	const backlog, deferSeconds = 64, 10
	fd, address, err := tcpSocket(netip.AddrPortFrom(on, 0))
	if err != nil {
		return nil, err
	}
	w := &witness{fd: fd}
	if on.Is6() {
		err = unix.SetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_V6ONLY, 0)
	}
	// Callers send no data, so with this option they never fill the queue.
	err = errors.Join(err, unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_DEFER_ACCEPT, deferSeconds))
	if err == nil {
		err = unix.Bind(fd, address)
	}
	if err == nil {
		err = unix.Listen(fd, backlog)
	}
	if err == nil {
		address, err = unix.Getsockname(fd)
	}
	if err != nil {
		w.close()
		return nil, err
	}
	switch a := address.(type) {
	case *unix.SockaddrInet4:
		w.port = uint16(a.Port)
	case *unix.SockaddrInet6:
		w.port = uint16(a.Port)
	}
	return w, nil
}

func (w *witness) close() { _ = unix.Close(w.fd) }

// askWitness returns a reason if the address leads to a network without that port. Silence
// or an ICMP error comes from a firewall, and shows nothing.
func askWitness(at netip.AddrPort) error {
	fd, address, err := tcpSocket(at)
	if err != nil {
		return reason.Wrap(reason.SetupFailed, "making a socket", err)
	}
	defer func() { _ = unix.Close(fd) }()
	_ = unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
	if err := unix.Connect(fd, address); errors.Is(err, unix.EADDRNOTAVAIL) {
		return reason.Wrap(reason.Busy, "finding a free port (net.ipv4.ip_local_port_range)", err)
	}
	for deadline := time.Now().Add(witnessWait); ; {
		_, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, int(max(0, time.Until(deadline).Milliseconds())))
		if !errors.Is(err, unix.EINTR) {
			break
		}
	}
	info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err == nil && info.State == unix.BPF_TCP_CLOSE && info.Segs_in > 0 {
		return errOtherNetwork
	}
	return nil
}
