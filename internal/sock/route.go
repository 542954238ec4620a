package sock

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/go-rdma/rdma/internal/reason"
)

// LinkIndex is the kernel's number for a network interface. Zero is none.
type LinkIndex int

// Protocol is what a flow carries.
type Protocol uint8

// The protocols.
const (
	TCP Protocol = iota
	UDP
	// NoProtocol is how rdma_cm looks a route up. Netlink cannot say that for
	// IPv4, where ICMP stands in for it.
	NoProtocol
)

// Flow is all that the kernel's rules can choose a route by.
type Flow struct {
	From, To      netip.AddrPort // without an address in From, the route picks one
	Protocol      Protocol
	Mark          uint32
	TypeOfService uint8
	User          *UID      // nil is this process's
	Link          LinkIndex // that the flow is bound to
}

// Hop is where a host hands a packet on.
type Hop struct {
	Link    LinkIndex
	Gateway netip.Addr // invalid if the destination is on the link
}

// Way is the route of one flow. It takes no account of IPsec or of the firewall.
type Way struct {
	Hop
	Source       netip.Addr
	Local        bool // the destination is this host
	ByRule       bool // the route is not from the main table
	Encapsulated bool // by the route itself: `ip route add … encap`
	MTU          int  // the route's own, set or learnt; zero leaves it to the link
	Expires      bool // as a learnt path MTU does
	FixedMSS     bool // the route has advmss
}

// ErrNoRoute is in the chain of a lookup that found no route, or one of the
// types unreachable, prohibit and blackhole.
var ErrNoRoute = errors.New("no route")

// Link describes a network interface.
type Link struct {
	Name      string
	Kind      string // as in `ip link add type KIND`; empty for hardware
	Loopback  bool
	MTU, MTU6 int       // IPv6 has an MTU of its own
	Lower     LinkIndex // the link in this namespace that it sends through
	Master    LinkIndex // the link that it is a port of
}

// Queue is the NAPI id of a receive queue. Packets from a link without one, such
// as WireGuard or a TUN device, have zero.
type Queue uint32

// State is what a connected socket shows of its routing.
type State struct {
	Flow         Flow
	Device       string // that the socket is bound to
	SourceRouted bool   // it has IP options or a routing header
	// MTU is that of the route that the socket uses, IPsec included. It is zero
	// for Multipath TCP, which has several.
	MTU int
	// AdvertisedMTU is the segment size that the socket announced, plus headers.
	AdvertisedMTU int
	Arrival       LinkIndex // see [Arrival]
	Queue         Queue     // that the latest packet came from
	QueueKnown    bool      // the kernel keeps it
}

// Target is where a dial goes, and how the routing table would get it there.
type Target struct {
	Addr   netip.AddrPort
	Source netip.Addr
	Local  bool // an address of this host
	OnLink bool // reached without a router

	SourceFixed bool      // the program chose Source
	Link        LinkIndex // the interface that the route leaves by
	ByRule      bool      // the route is not from the main table
	Namespace   Namespace // of the socket, which the caller fills in
}

// RouteFrom looks up how a TCP connection would reach addr, from source if that is valid.
func RouteFrom(source, addr netip.AddrPort) (Target, error) {
	t := Target{Addr: addr, OnLink: true, Source: source.Addr(), SourceFixed: source.IsValid()}
	way, err := wayTo(source, addr)
	if err != nil && t.SourceFixed {
		way, err = wayTo(netip.AddrPort{}, addr) // a transparent proxy's source is not this host's
	}
	if err != nil {
		code := reason.RouteUnknown // as where netlink is forbidden
		if errors.Is(err, ErrNoRoute) {
			code = reason.NoRoute
		}
		return t, reason.Wrap(code, fmt.Sprintf("looking up the route to %v", addr.Addr()), err)
	}
	t.Local, t.OnLink, t.Link, t.ByRule = way.Local, !way.Gateway.IsValid(), way.Link, way.ByRule
	if !t.SourceFixed {
		t.Source = way.Source
	}
	return t, nil
}

func wayTo(source, addr netip.AddrPort) (Way, error) {
	if ip := addr.Addr(); ip.IsLoopback() {
		return Way{Local: true, Source: Loopback(ip.Is4())}, nil
	}
	way, err := LookUp(Flow{From: source, To: addr})
	if err == nil && !way.Source.IsValid() {
		err = fmt.Errorf("%w with a source address", ErrNoRoute)
	}
	return way, err
}

// ErrNoOwner is how Owner fails for a socket that has been closed, or not accepted yet.
var ErrNoOwner = errors.New("no process holds it")

// ErrNoSocket is how it fails if there is no such socket, and if the kernel lacks tcp_diag.
var ErrNoSocket = fmt.Errorf("there is none, so %w", ErrNoOwner)
