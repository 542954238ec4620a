package sock

import (
	"cmp"
	"errors"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/wire"
)

// options reads a socket's options, and keeps the first error.
type options struct {
	fd  int
	v4  bool // of the connection, whatever the socket's family
	err error
}

func (o *options) note(err error) { o.err = cmp.Or(o.err, os.NewSyscallError("getsockopt", err)) }

func (o *options) number(level, name int) int {
	v, err := unix.GetsockoptInt(o.fd, level, name)
	o.note(err)
	return v
}

// ip reads an option that has one name in IPv4 and another in IPv6.
func (o *options) ip(name4, name6 int) int {
	if o.v4 {
		return o.number(unix.IPPROTO_IP, name4)
	}
	return o.number(unix.IPPROTO_IPV6, name6)
}

func (o *options) flow(e wire.Ends) Flow {
	const ecnBits = 3
	return Flow{
		From: e.Local, To: e.Remote,
		Mark:          uint32(o.number(unix.SOL_SOCKET, unix.SO_MARK)),
		TypeOfService: uint8(o.ip(unix.IP_TOS, unix.IPV6_TCLASS)) &^ ecnBits,
	}
}

// FlowOf returns the flow of a socket that is about to connect.
func FlowOf(raw syscall.RawConn, e wire.Ends) (f Flow, err error) {
	o := options{v4: e.Remote.Addr().Is4()}
	err = raw.Control(func(fd uintptr) {
		o.fd = int(fd)
		f = o.flow(e)
	})
	return f, cmp.Or(err, o.err)
}

// StateOf reads what a connected socket shows of its routing, without privileges.
func StateOf(c *net.TCPConn) (s State, err error) {
	e := Ends(c)
	o := options{v4: e.Remote.Addr().Is4()}
	err = control(c, func(fd int) {
		o.fd = fd
		s.Flow = o.flow(e)
		// Rules go by the socket's owner, who need not be this process's user.
		var stat unix.Stat_t
		o.err = cmp.Or(o.err, os.NewSyscallError("fstat", unix.Fstat(fd, &stat)))
		owner := UID(stat.Uid)
		s.Flow.User = &owner
		device, err := unix.GetsockoptString(fd, unix.SOL_SOCKET, unix.SO_BINDTODEVICE)
		o.note(err)
		s.Device, s.AdvertisedMTU, s.Arrival = device, o.advertisedMTU(), arrival(fd)
		if o.err != nil {
			return
		}
		queue, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_INCOMING_NAPI_ID)
		s.Queue, s.QueueKnown = Queue(queue), err == nil
		if s.MTU = o.ip(unix.IP_MTU, unix.IPV6_MTU); errors.Is(o.err, unix.EOPNOTSUPP) {
			o.err = nil // Multipath TCP
			return
		}
		// Each of these gives its first four bytes, which are never all zero.
		s.SourceRouted = o.ip(unix.IP_OPTIONS, unix.IPV6_RTHDR) != 0
	})
	return s, cmp.Or(err, o.err)
}

func (o *options) advertisedMTU() int {
	const (
		headers4, headers6 = 40, 60
		hasTimestamps      = 1 // TCPI_OPT_TIMESTAMPS
		timestampsSize     = 12
	)
	info, err := unix.GetsockoptTCPInfo(o.fd, unix.IPPROTO_TCP, unix.TCP_INFO)
	if err != nil {
		o.note(err)
		return 0
	}
	mtu := int(info.Advmss) + headers6
	if o.v4 {
		mtu = int(info.Advmss) + headers4
	}
	// The kernel takes the option's room off when the handshake ends.
	if info.Options&hasTimestamps != 0 && info.State != unix.BPF_TCP_SYN_RECV {
		mtu += timestampsSize
	}
	return mtu
}

// Arrival returns the link by which an accepted connection's handshake came in.
// For a dialed connection the kernel does not keep it, and the result is zero.
func Arrival(c *net.TCPConn) (link LinkIndex) {
	_ = control(c, func(fd int) { link = arrival(fd) })
	return link
}

// arrival reads the socket's multicast interface, where TCP keeps that link.
func arrival(fd int) LinkIndex {
	if link, err := unix.GetsockoptInt(fd, unix.IPPROTO_IPV6, unix.IPV6_MULTICAST_IF); err == nil {
		return LinkIndex(link)
	}
	// IPv4 shows the index only in a control message, and only with IP_PKTINFO.
	if unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_PKTINFO, 1) != nil {
		return 0
	}
	defer func() { _ = unix.SetsockoptInt(fd, unix.IPPROTO_IP, unix.IP_PKTINFO, 0) }()
	// Package unix has no call for this option. That of an ICMPv6 filter reads
	// eight words, which hold the message's header and then the index.
	message, err := unix.GetsockoptICMPv6Filter(fd, unix.IPPROTO_IP, unix.IP_PKTOPTIONS)
	if err != nil {
		return 0
	}
	return LinkIndex(message.Data[unix.SizeofCmsghdr/4])
}
