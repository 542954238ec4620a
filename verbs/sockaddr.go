package verbs

import (
	"encoding/binary"
	"fmt"
	"math/bits"
	"net"
	"net/netip"
	"strconv"
	"syscall"
	"unsafe"

	"github.com/go-rdma/rdma/verbs/internal/abi"
)

// sockaddr is a C socket address of either family.
type sockaddr abi.Sockaddr6

func (s *sockaddr) ipv4() *abi.Sockaddr4 { return (*abi.Sockaddr4)(unsafe.Pointer(s)) }

func (s *sockaddr) ipv6Bytes() *[16]byte { return (*[16]byte)(unsafe.Pointer(&s.Addr)) }

func newSockaddr(address netip.AddrPort) (*sockaddr, error) {
	s, ip := &sockaddr{Port: bits.ReverseBytes16(address.Port())}, address.Addr().Unmap()
	switch {
	case ip.Is4():
		s.Family = abi.AF_INET
		s.ipv4().Addr.Addr = binary.NativeEndian.Uint32(ip.AsSlice())
		return s, nil
	case !ip.IsValid():
		return nil, fmt.Errorf("verbs: missing address: %w", syscall.EINVAL)
	}
	s.Family, *s.ipv6Bytes() = abi.AF_INET6, ip.As16()
	if zone := ip.Zone(); zone != "" {
		index, err := strconv.ParseUint(zone, 10, 32)
		if err != nil {
			link, err := net.InterfaceByName(zone)
			if err != nil {
				return nil, fmt.Errorf("verbs: zone of %v: %w", ip, syscall.ENXIO)
			}
			index = uint64(link.Index)
		}
		s.Scope_id = uint32(index)
	}
	return s, nil
}

// addrPort returns the zero value if s is not set. A zone is an interface's index.
func (s *sockaddr) addrPort() netip.AddrPort {
	var ip netip.Addr
	switch s.Family {
	case abi.AF_INET:
		var b [4]byte
		binary.NativeEndian.PutUint32(b[:], s.ipv4().Addr.Addr)
		ip = netip.AddrFrom4(b)
	case abi.AF_INET6:
		ip = netip.AddrFrom16(*s.ipv6Bytes()).Unmap()
		if s.Scope_id != 0 && ip.IsLinkLocalUnicast() {
			ip = ip.WithZone(strconv.FormatUint(uint64(s.Scope_id), 10))
		}
	default:
		return netip.AddrPort{}
	}
	return netip.AddrPortFrom(ip, bits.ReverseBytes16(s.Port))
}
