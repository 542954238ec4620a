package route

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

const eth0, eth1 sock.LinkIndex = 2, 3

var (
	direct = sock.Hop{Link: eth0}
	routed = sock.Hop{Link: eth0, Gateway: netip.MustParseAddr("10.0.0.254")}
	aside  = sock.Hop{Link: eth1}
)

// ordinary is an accepted connection on a flat network, which may move to RDMA.
func ordinary() connection {
	return connection{
		ways: ways{
			tcp: sock.Way{Hop: direct}, links: []sock.Link{{Name: "eth0", MTU: 9000, MTU6: 8000}},
			equals: []sock.Hop{direct}, rdma: []sock.Hop{direct, direct}, home: eth0,
		},
		socket:    sock.State{Flow: sock.Flow{To: netip.MustParseAddrPort("10.0.0.2:80")}, MTU: 9000, AdvertisedMTU: 9000},
		widestMTU: 9000,
	}
}

type change func(*connection)

func goes(h sock.Hop) change { return func(c *connection) { c.tcp.Hop, c.equals = h, []sock.Hop{h} } }
func kind(k string) change   { return func(c *connection) { c.links[0].Kind = k } }
func over(k string) change {
	return func(c *connection) { c.links = append(c.links, sock.Link{Kind: k}) }
}

func comes(link sock.LinkIndex, kind string) change {
	return func(c *connection) { c.arrival = arrival{link: link, links: []sock.Link{{Kind: kind}}} }
}

func mtus(route, socket, advertised int) change {
	return func(c *connection) { c.tcp.MTU, c.socket.MTU, c.socket.AdvertisedMTU = route, socket, advertised }
}

func mapped(c *connection)    { c.mapped, c.home = true, 0 }
func learnt(c *connection)    { c.tcp.Expires = true }
func advmss(c *connection)    { c.tcp.FixedMSS = true }
func multipath(c *connection) { c.equals = []sock.Hop{direct, routed, aside} }
func ipv6(c *connection)      { c.socket.Flow.To = netip.MustParseAddrPort("[fd00::2]:80") }

func TestDecision(t *testing.T) {
	const allowed, other, tunnel, ipsec, unknown = "", reason.OtherRoute, reason.Tunnel, reason.IPsec, reason.RouteUnknown
	encrypted := mtus(0, 8966, 9000)
	for _, c := range []struct {
		name    string
		changes []change
		want    reason.Code
	}{
		{"ordinary", nil, allowed},
		{"within this host", []change{func(c *connection) { c.tcp.Local = true }, encrypted, goes(aside)}, allowed},

		{"another link", []change{goes(aside)}, other},
		{"another router", []change{goes(routed)}, other},
		{"another way for UDP alone", []change{func(c *connection) { c.rdma[1] = routed }}, other},
		{"no route for RDMA", []change{func(c *connection) { c.rdma[0] = sock.Hop{} }}, other},
		{"both routed off RDMA's link", []change{goes(aside), func(c *connection) { c.rdma = []sock.Hop{aside} }}, other},
		{"source routing", []change{func(c *connection) { c.socket.SourceRouted = true }}, other},
		{"another hop of one route", []change{goes(aside), multipath}, allowed},
		{"came by another link", []change{comes(eth1, "")}, other},
		{"came by another hop of one route", []change{comes(eth1, ""), multipath}, allowed},

		{"WireGuard", []change{goes(aside), kind("wireguard")}, tunnel},
		{"a tunnel with the RDMA address", []change{kind("macsec")}, tunnel},
		{"a kind of the future", []change{kind("novel")}, tunnel},
		{"VLAN on a bond", []change{kind("vlan"), over("bond")}, allowed},
		{"VLAN on a tunnel", []change{kind("vlan"), over("macsec")}, tunnel},
		{"encapsulating route", []change{func(c *connection) { c.tcp.Encapsulated = true }, encrypted}, tunnel},
		{"came from no device's queue", []change{func(c *connection) { c.arrival.queueless = true }}, tunnel},
		{"came by a tunnel", []change{comes(eth1, "tun")}, tunnel},

		{"IPsec", []change{encrypted}, ipsec},
		{"IPsec with a route of its own", []change{encrypted, goes(routed)}, ipsec},
		{"IPv6's own MTU", []change{ipv6, mtus(0, 8000, 8000)}, allowed},
		{"IPsec on IPv6", []change{ipv6, mtus(0, 7966, 8000)}, ipsec},
		{"a link beyond IPv4's MTU", []change{func(c *connection) { c.links[0].MTU = 65536 }, mtus(0, 65535, 65535)}, allowed},
		{"a route's MTU", []change{mtus(4200, 4200, 4200)}, allowed},
		{"IPsec under a route's MTU", []change{mtus(4200, 4166, 4200)}, ipsec},
		{"IPsec tunnel behind a route's MTU", []change{mtus(4200, 4200, 9000)}, ipsec},
		{"a path MTU learnt before", []change{learnt, mtus(4200, 4200, 4200)}, allowed},
		{"IPsec under a learnt MTU", []change{learnt, mtus(4200, 4166, 4200)}, ipsec},
		{"a learnt MTU that equals the socket's under IPsec", []change{learnt, mtus(8966, 8966, 9000)}, unknown},
		{"a learnt MTU that the socket has not met", []change{learnt, mtus(4200, 8966, 9000)}, unknown},
		{"a small MSS on the widest link", []change{mtus(0, 9000, 1240)}, allowed},
		{"a small MSS beside a wider link", []change{mtus(4200, 4200, 1240)}, unknown},
		{"a route's MSS beside a wider link", []change{advmss, mtus(4200, 4200, 4200)}, unknown},
		{"a route's large MSS on the widest link", []change{advmss, mtus(0, 9000, 16000)}, allowed},
		{"IPsec with a small MSS", []change{mtus(0, 8966, 1240)}, ipsec},
		{"Multipath TCP", []change{mtus(0, 0, 9000)}, unknown},

		{"mapped under IPsec", []change{mapped, encrypted}, allowed},
		{"mapped in a tunnel", []change{mapped, kind("wireguard")}, allowed},
		{"mapped, but singled out by a rule", []change{mapped, goes(aside), kind("wireguard")}, other},
	} {
		t.Run(c.name, func(t *testing.T) {
			conn := ordinary()
			for _, apply := range c.changes {
				apply(&conn)
			}
			var got reason.Code
			if why := conn.decide(); why != nil {
				got = why.Code
				assert.True(t, IsVerdict(got))
			}
			assert.Equal(t, c.want, got)
		})
	}
}
