// Package sock asks the kernel the things about TCP sockets and routes that
// package net does not expose. Only Linux answers; elsewhere every question
// gives a reason with the code Unsupported.
package sock

import (
	"net"
	"net/netip"
	"time"

	"github.com/go-rdma/rdma/internal/wire"
)

// LongAgo is a deadline that interrupts a call at once.
var LongAgo = time.Unix(1, 0)

// UID is a user id.
type UID uint32

// Ends returns a connection's addresses, with IPv4 addresses in their short form.
func Ends(c net.Conn) wire.Ends {
	return wire.Ends{Local: AddrPort(c.LocalAddr()), Remote: AddrPort(c.RemoteAddr())}
}

// AddrPort returns a TCP address with IPv4 in its short form, or the zero value
// for any other kind of address.
func AddrPort(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	ap := tcp.AddrPort()
	return netip.AddrPortFrom(ap.Addr().Unmap(), ap.Port())
}

// Reset closes a connection so that the peer sees a reset and no TIME_WAIT
// state remains.
func Reset(c *net.TCPConn) {
	_ = c.SetLinger(0)
	_ = c.Close()
}

// Health is the state of a connection's sending side.
type Health struct {
	// Closed means that the connection has ended in both directions.
	Closed bool
	// Unacked is the number of bytes written that the peer's kernel has not
	// acknowledged, and still can.
	Unacked int
	// Unsent is how many of those have yet to leave for the first time.
	Unsent int
	// InFlight means that some of those are on the network. Output that waits with none
	// in flight waits for the peer to read.
	InFlight bool
}

// Input is what a socket has for a read. Data comes first.
type Input struct {
	Data  bool
	FIN   bool // or CloseRead, or a reset
	Reset bool // or any other error that no call has taken yet
}

// Binding is the address of a TCP listener, as the kernel reports it.
type Binding struct {
	Addr   netip.AddrPort
	V6Only bool
	// OnFabric says that the address is on the RDMA network already, and is not mapped.
	OnFabric bool
	// Shared says that the socket has SO_REUSEPORT, so others may get its port's connections.
	Shared bool
	// Deferred says that it has TCP_DEFER_ACCEPT, which hides a connection until it has data.
	Deferred bool
	// ForConnection says that the address is not a listener's but a dialed connection's.
	ForConnection bool
	Namespace     Namespace
}

// Namespace is a network namespace.
type Namespace uint64

// Home is the process's own.
const Home Namespace = 0

// Progress is how many bytes a connection has carried in both directions together, as the
// kernel has counted them. Some that this end has sent may still be on their way.
type Progress struct{ AtLeast, AtMost uint64 }

// Between reports whether p can be the far end's count, taken between two of this end's.
func (p Progress) Between(before, after Progress) bool {
	const flags = 4 // SYN and FIN count as bytes, though not in every counter
	return p.AtMost+flags >= before.AtLeast && p.AtLeast <= after.AtMost+flags
}

// Loopback returns the loopback address of IPv4 or of IPv6.
func Loopback(v4 bool) netip.Addr {
	if v4 {
		return netip.AddrFrom4([4]byte{127, 0, 0, 1})
	}
	return netip.IPv6Loopback()
}
