package route

import (
	"fmt"
	"slices"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// ways is what the routing tables say about a TCP connection and its RDMA path.
type ways struct {
	tcp    sock.Way
	links  []sock.Link // the link of tcp, and then those beneath it
	equals []sock.Hop  // all next hops of tcp's route, any of which the kernel may pick

	// mapped says that the operator has given RDMA other addresses. Then rdma
	// holds the way of TCP's addresses for a flow that no rule singles out.
	mapped bool
	rdma   []sock.Hop
	home   sock.LinkIndex // holds RDMA's source address, unless mapped
}

func refuse(code reason.Code, format string, args ...any) *reason.Error {
	return reason.New(code, fmt.Sprintf(format, args...))
}

// plainKinds are the kinds of link that send IP packets as they are. Any other
// counts as a tunnel, so that a kind from a later kernel does too.
var plainKinds = []string{
	"", "bond", "bridge", "dsa", "dummy", "ipoib", "ipvlan", "ipvtap", "macvlan", "macvtap",
	"netkit", "openvswitch", "team", "veth", "vlan", "vrf",
}

// tunnelIn returns a reason if one of the links is a tunnel. That holds even for
// a tunnel with an RDMA address: a card sends from it without the encapsulation.
func tunnelIn(links []sock.Link) *reason.Error {
	for _, link := range links {
		if !slices.Contains(plainKinds, link.Kind) {
			return refuse(reason.Tunnel, "TCP goes through %s, a link of the kind %s", link.Name, link.Kind)
		}
	}
	return nil
}

// decide returns a reason if RDMA would not take TCP's way.
func (w ways) decide() *reason.Error {
	if w.tcp.Local {
		return nil
	}
	if !w.mapped {
		if why := tunnelIn(w.links); why != nil {
			return why
		}
		if w.tcp.Encapsulated {
			return refuse(reason.Tunnel, "TCP's route by %s encapsulates its packets", w.links[0].Name)
		}
	}
	for _, hop := range w.rdma {
		permitted := hop == w.tcp.Hop || slices.Contains(w.equals, hop)
		if !permitted || !w.mapped && hop.Link != w.home {
			via := ""
			if w.tcp.Gateway.IsValid() {
				via = " via " + w.tcp.Gateway.String()
			}
			return refuse(reason.OtherRoute, "TCP leaves by %s%s, and RDMA would go another way", w.links[0].Name, via)
		}
	}
	return nil
}

// arrival is how the peer's packets come in. It is all that shows of a mark which
// the peer's firewall sets. The zero value stands for TCP's own link, or for one
// that cannot be seen.
type arrival struct {
	link  sock.LinkIndex
	links []sock.Link // link, and then those beneath it
	// queueless says that they come from no device's queue, on a host with a tunnel that has none.
	queueless bool
}

// connection adds what only a connected socket shows.
type connection struct {
	ways
	socket  sock.State
	arrival arrival
	// widestMTU is the largest of any link. It is needed only with a fixed MSS.
	widestMTU int
}

// decide returns a reason if the connection must stay on TCP.
func (c connection) decide() *reason.Error {
	switch {
	case c.tcp.Local:
		return nil
	case c.socket.SourceRouted:
		return refuse(reason.OtherRoute, "the socket has IP options or a routing header")
	}
	why := c.ways.decide()
	if c.mapped || why != nil && why.Code == reason.Tunnel {
		return why
	}
	// An IPsec tunnel often comes with a route of its own, so it is named first.
	hidden := c.encryption()
	if hidden != nil && (hidden.Code == reason.IPsec || why == nil) {
		return hidden
	}
	if why != nil {
		return why
	}
	return c.arrival.decide(c.equals)
}

// decide returns a reason unless the packets come by a link of the hops.
func (a arrival) decide(hops []sock.Hop) *reason.Error {
	if a.queueless {
		return refuse(reason.Tunnel, "the peer's packets come from a tunnel, not from the RDMA interface's queues")
	}
	if why := tunnelIn(a.links); why != nil {
		return why
	}
	if a.link != 0 && !slices.ContainsFunc(hops, func(h sock.Hop) bool { return h.Link == a.link }) {
		return refuse(reason.OtherRoute, "TCP came in by %s, and RDMA would not", a.links[0].Name)
	}
	return nil
}

// routeMTU is the MTU that the socket has unless IPsec lowers it.
func (c connection) routeMTU() int {
	const largestIPv4 = 65535
	mtu, v4 := c.tcp.MTU, c.socket.Flow.To.Addr().Is4()
	switch {
	case mtu == 0 && v4:
		mtu = c.links[0].MTU
	case mtu == 0:
		mtu = c.links[0].MTU6
	}
	if v4 {
		return min(mtu, largestIPv4)
	}
	return mtu
}

// fixedMSS reports whether the advertised MSS was set, and so says nothing of the path.
func (c connection) fixedMSS() bool {
	return c.tcp.FixedMSS || c.socket.AdvertisedMTU < c.socket.MTU
}

// encryption returns a reason unless the socket is shown to be under no IPsec
// policy. Only root can list policies, but they leave two traces.
//
// The socket's MTU is the smaller of its route's, and of that of the encrypted
// packets' route less the overhead (xfrm_init_pmtu in Linux). In transport mode
// the routes are one, so the socket's MTU is always below its route's. In tunnel
// mode it is not, if the outer route is wider by the overhead or more. But the
// advertised MSS comes from the outer route (xfrm_default_advmss), and is then
// too large for the socket's own.
func (c connection) encryption() *reason.Error {
	mtu, route, advertised := c.socket.MTU, c.routeMTU(), c.socket.AdvertisedMTU
	switch {
	case mtu == 0:
		return refuse(reason.RouteUnknown, "the routes of Multipath TCP cannot be checked")
	case mtu < route:
		return refuse(reason.IPsec, "the socket's MTU is %d and its route's %d, which leaves room for IPsec", mtu, route)
	case mtu > route:
		return refuse(reason.RouteUnknown, "the route's MTU has changed from %d to %d since the socket last used it", mtu, route)
	case c.fixedMSS() && c.widestMTU > mtu:
		return refuse(reason.RouteUnknown, "a fixed MSS or a virtual address would hide an IPsec tunnel over a link with an MTU above %d", mtu)
	case c.fixedMSS() || advertised == mtu:
		return nil
	case c.tcp.Expires:
		return refuse(reason.RouteUnknown, "the learnt path MTU of %d would hide an IPsec tunnel", mtu)
	}
	return refuse(reason.IPsec, "the socket's packets travel inside those of a route with MTU %d, where its own has %d", advertised, mtu)
}
