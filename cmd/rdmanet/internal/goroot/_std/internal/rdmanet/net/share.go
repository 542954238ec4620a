package net

import (
	"internal/poll"
	"net/netip"
	"syscall"
)

// This package is a copy of package net for the engine, which lies below the real one. The
// two share a socket's poll.FD, and so its deadlines and its count of users.

// Shared is a socket of the real package.
type Shared struct {
	FD     *poll.FD
	Family int
	Net    string
	Owner  syscall.Conn
}

func (s Shared) netFD(local, remote Addr) *netFD {
	return &netFD{
		pfd: s.FD, owner: s.Owner, family: s.Family, sotype: syscall.SOCK_STREAM, net: s.Net, laddr: local, raddr: remote,
	}
}

// TCPConn returns the socket as a connection of this package.
func (s Shared) TCPConn(local, remote netip.AddrPort) *TCPConn {
	return &TCPConn{conn{s.netFD(TCPAddrFromAddrPort(local), TCPAddrFromAddrPort(remote))}}
}

// UnixConn does that for a Unix stream socket.
func (s Shared) UnixConn(local, remote string) *UnixConn {
	return &UnixConn{conn{s.netFD(&UnixAddr{Name: local, Net: s.Net}, &UnixAddr{Name: remote, Net: s.Net})}}
}

// TCPListener returns it as a listener, for which the real package accepts.
func (s Shared) TCPListener(local netip.AddrPort, accept func() (*TCPConn, error)) *TCPListener {
	return &TCPListener{fd: s.netFD(TCPAddrFromAddrPort(local), nil), acceptShared: accept}
}

// OwnerOf returns the real package's connection.
func OwnerOf(c *TCPConn) syscall.Conn { return c.fd.owner }

func (ln *TCPListener) accept() (*TCPConn, error) {
	if ln.acceptShared != nil {
		return ln.acceptShared()
	}
	return ln.plainAccept()
}
