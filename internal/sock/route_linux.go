package sock

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"
)

// Offsets in struct rtmsg.
const (
	routeFamily = iota
	routeToBits
	routeFromBits
	routeTypeOfService
	routeType  = 7
	routeFlags = 8
)

func word(v uint32) []byte { return native.AppendUint32(nil, v) }

func (f Flow) request(flags uint32) []byte {
	from, to := f.From.Addr(), f.To.Addr()
	b := make([]byte, unix.SizeofRtMsg, 128)
	b[routeFamily], b[routeToBits], b[routeTypeOfService] = family(to), byte(to.BitLen()), f.TypeOfService
	b = appendAttribute(b, unix.RTA_DST, to.AsSlice())
	if to.Is4() {
		flags |= unix.RTM_F_LOOKUP_TABLE // IPv6 names the table unasked
	}
	native.PutUint32(b[routeFlags:], flags)
	if from.IsValid() {
		b[routeFromBits] = byte(from.BitLen())
		b = appendAttribute(b, unix.RTA_SRC, from.AsSlice())
	}
	switch {
	case f.Protocol == TCP:
		b = appendAttribute(b, unix.RTA_IP_PROTO, []byte{unix.IPPROTO_TCP})
	case f.Protocol == UDP:
		b = appendAttribute(b, unix.RTA_IP_PROTO, []byte{unix.IPPROTO_UDP})
	case to.Is4():
		b = appendAttribute(b, unix.RTA_IP_PROTO, []byte{unix.IPPROTO_ICMP})
	}
	b = appendAttribute(b, unix.RTA_SPORT, binary.BigEndian.AppendUint16(nil, f.From.Port()))
	b = appendAttribute(b, unix.RTA_DPORT, binary.BigEndian.AppendUint16(nil, f.To.Port()))
	b = appendAttribute(b, unix.RTA_MARK, word(f.Mark))
	b = appendAttribute(b, unix.RTA_OIF, word(uint32(f.Link)))
	if f.User != nil {
		b = appendAttribute(b, unix.RTA_UID, word(uint32(*f.User)))
	}
	return b
}

// describe asks for one route or link, and splits the answer after its header.
func describe(kind uint16, body []byte, headerSize, room int) ([]byte, attributes, error) {
	answer, err := ask(unix.NETLINK_ROUTE, kind, 0, body, room)
	if err != nil {
		return nil, nil, err
	}
	if len(answer.Data) < headerSize {
		return nil, nil, errors.New("netlink: the answer is cut short")
	}
	return answer.Data[:headerSize], parseAttributes(answer.Data[headerSize:]), nil
}

// LookUp asks the kernel for a flow's route, as `ip route get` does.
func LookUp(f Flow) (Way, error) {
	header, a, err := describe(unix.RTM_GETROUTE, f.request(0), unix.SizeofRtMsg, shortAnswer)
	if refusal, ok := err.(unix.Errno); ok { //nolint:errorlint // only the kernel's answer is a bare number
		return Way{}, fmt.Errorf("%w (%w)", ErrNoRoute, refusal)
	}
	if err != nil {
		return Way{}, err
	}
	const expiresWord = 2 // of struct rta_cacheinfo
	metrics := parseAttributes(a[unix.RTA_METRICS])
	way := Way{
		Hop:          Hop{Link: LinkIndex(a.number(unix.RTA_OIF, 0)), Gateway: a.gateway()},
		Source:       f.From.Addr(),
		Local:        header[routeType] == unix.RTN_LOCAL,
		ByRule:       a.number(unix.RTA_TABLE, 0) != unix.RT_TABLE_MAIN,
		Encapsulated: a[unix.RTA_ENCAP_TYPE] != nil,
		MTU:          metrics.number(unix.RTAX_MTU, 0),
		Expires:      a.number(unix.RTA_CACHEINFO, expiresWord) != 0,
		FixedMSS:     metrics.number(unix.RTAX_ADVMSS, 0) != 0,
	}
	if !way.Source.IsValid() {
		way.Source, _ = netip.AddrFromSlice(a[unix.RTA_PREFSRC])
	}
	return way, nil
}

func (a attributes) gateway() netip.Addr {
	value := a[unix.RTA_GATEWAY]
	if via := a[unix.RTA_VIA]; len(via) > 2 {
		value = via[2:] // after the address family
	}
	addr, _ := netip.AddrFromSlice(value)
	return addr
}

// Hops returns all the next hops of the table entry that a flow matches. For an
// address of this host, the one hop has the link that holds the address.
func Hops(f Flow) ([]Hop, error) {
	_, a, err := describe(unix.RTM_GETROUTE, f.request(unix.RTM_F_FIB_MATCH), unix.SizeofRtMsg, longAnswer)
	if err != nil {
		return nil, err
	}
	var hops []Hop
	for next := range records(a[unix.RTA_MULTIPATH], unix.SizeofRtNexthop) {
		const linkOffset = 4 // in struct rtnexthop
		hops = append(hops, Hop{
			Link:    LinkIndex(native.Uint32(next[linkOffset:])),
			Gateway: parseAttributes(next[unix.SizeofRtNexthop:]).gateway(),
		})
	}
	if hops == nil {
		hops = []Hop{{Link: LinkIndex(a.number(unix.RTA_OIF, 0)), Gateway: a.gateway()}}
	}
	return hops, nil
}

// LinkOf describes a network interface.
func LinkOf(index LinkIndex) (Link, error) {
	const (
		indexOffset, flagsOffset = 4, 8 // in struct ifinfomsg
		mtu6Word                 = 2    // DEVCONF_MTU6
	)
	body := make([]byte, unix.SizeofIfInfomsg)
	native.PutUint32(body[indexOffset:], uint32(index))
	header, a, err := describe(unix.RTM_GETLINK, body, unix.SizeofIfInfomsg, longAnswer)
	if err != nil {
		return Link{}, fmt.Errorf("interface %d: %w", index, err)
	}
	inet6 := parseAttributes(parseAttributes(a[unix.IFLA_AF_SPEC])[unix.AF_INET6])
	link := Link{
		Name:     unix.ByteSliceToString(a[unix.IFLA_IFNAME]),
		Kind:     unix.ByteSliceToString(parseAttributes(a[unix.IFLA_LINKINFO])[unix.IFLA_INFO_KIND]),
		Loopback: native.Uint32(header[flagsOffset:])&unix.IFF_LOOPBACK != 0,
		Master:   LinkIndex(a.number(unix.IFLA_MASTER, 0)),
		MTU:      a.number(unix.IFLA_MTU, 0),
		MTU6:     inet6.number(unix.IFLA_INET6_CONF, mtu6Word),
	}
	if a[unix.IFLA_LINK_NETNSID] == nil {
		link.Lower = LinkIndex(a.number(unix.IFLA_LINK, 0))
	}
	return link, nil
}
