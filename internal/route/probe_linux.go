package route

import (
	"cmp"
	"net/netip"
	"os"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/sock"
)

// probeMTU returns the MTU, IPsec included, of a TCP socket that is connected as the flow is,
// but from another port. It sends nothing, since fast open leaves the SYN to the first write.
// Where the host has switched fast open off for clients, it fails.
func probeMTU(flow sock.Flow) (mtu int, err error) {
	family, level, mtuOption, classOption := unix.AF_INET6, unix.IPPROTO_IPV6, unix.IPV6_MTU, unix.IPV6_TCLASS
	if flow.To.Addr().Is4() {
		family, level, mtuOption, classOption = unix.AF_INET, unix.IPPROTO_IP, unix.IP_MTU, unix.IP_TOS
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return 0, os.NewSyscallError("socket", err)
	}
	defer unix.Close(fd)
	set := func(what string, level, option, value int) error {
		if value == 0 {
			return nil // a mark takes privileges, even if it is none
		}
		return os.NewSyscallError("setsockopt "+what, unix.SetsockoptInt(fd, level, option, value))
	}
	err = cmp.Or(
		set("TCP_FASTOPEN_CONNECT", unix.IPPROTO_TCP, unix.TCP_FASTOPEN_CONNECT, 1),
		set("TCP_FASTOPEN_NO_COOKIE", unix.IPPROTO_TCP, unix.TCP_FASTOPEN_NO_COOKIE, 1),
		set("SO_MARK", unix.SOL_SOCKET, unix.SO_MARK, int(flow.Mark)),
		set("IP_TOS", level, classOption, int(flow.TypeOfService)),
		os.NewSyscallError("bind", unix.Bind(fd, sockaddr(netip.AddrPortFrom(flow.From.Addr(), 0)))),
	)
	if err != nil {
		return 0, err
	}
	if err := unix.Connect(fd, sockaddr(flow.To)); err != nil {
		return 0, os.NewSyscallError("connect", err)
	}
	mtu, err = unix.GetsockoptInt(fd, level, mtuOption)
	return mtu, os.NewSyscallError("getsockopt IP_MTU", err)
}

func sockaddr(a netip.AddrPort) unix.Sockaddr {
	if a.Addr().Is4() {
		return &unix.SockaddrInet4{Addr: a.Addr().As4(), Port: int(a.Port())}
	}
	return &unix.SockaddrInet6{Addr: a.Addr().As16(), Port: int(a.Port())}
}
