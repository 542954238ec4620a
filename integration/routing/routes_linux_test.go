package routing

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/rdmanet"
)

// rule sends what a selector matches to the other host by a route of its own.
func rule(selector, route string) policy {
	return policy{
		"ip route add $you " + route + " table 100; ip rule add pref 100 " + selector + " table 100",
		"ip rule del pref 100; ip route flush table 100",
	}
}

// aside is a route by the cable without RDMA, from the address on the RDMA network.
const aside = "via $gateway dev eth1 src $me"

// firewall sets the mark 7 on the packets that a match selects.
func firewall(chain, match string) policy {
	return policy{
		`nft "table inet marks { chain marks { type ` + chain + ` priority mangle; ` + match + ` meta mark set 7; }; }"`,
		"nft delete table inet marks",
	}
}

// forgetPathMTU undoes a side effect of a firewall's mark: the host takes the
// other way's MTU for that of the unmarked route, and Soft-RoCE obeys it.
const forgetPathMTU = "ip route flush cache"

var marked = socket{Mark: 7}

func TestRDMATakesNoOtherWayThanTCP(t *testing.T) {
	r := newRig(t)
	const other = rdmanet.ReasonOtherRoute
	v6, source := r.server.Addr6(), netip.MustParseAddr("192.0.2.11")
	alias := policy{"ip address add 192.0.2.1$n/24 dev eth0", "ip address del 192.0.2.1$n/24 dev eth0"}
	byMark, asRoot := rule("fwmark 7", aside), link{client: end{root: true}, server: end{root: true}}
	byMark6 := policy{
		"ip route add $you6 via fe80::ff:fe00:10$m dev eth1 table 100; ip -6 rule add pref 100 fwmark 7 table 100",
		"ip -6 rule del pref 100; ip -6 route flush table 100",
	}
	inherit := policy{"echo 1 >/proc/sys/net/ipv4/tcp_fwmark_accept", "echo 0 >/proc/sys/net/ipv4/tcp_fwmark_accept"}
	assertAside := func(t *testing.T, s side) {
		t.Helper()
		assert.Positive(t, s.sent[plainLink].SecretElsewhere)
		assert.Zero(t, s.sent[rdmaLink].SecretElsewhere)
	}

	// What the client can see before it connects keeps every packet off RDMA.
	for _, c := range []struct {
		name       string
		end        end
		to         netip.Addr
		unaffected link
	}{
		{name: "mark", end: end{policy: byMark, socket: marked, root: true}},
		{name: "mark that selects the source", end: end{policy: rule("fwmark 7", "via $gateway"), socket: marked, root: true}},
		{name: "mark on IPv6", end: end{policy: byMark6, socket: marked, root: true}, to: v6, unaffected: link{to: v6}},
		{name: "user", end: end{policy: rule("uidrange 1000-1000", aside)}, unaffected: asRoot},
		{name: "port", end: end{policy: rule("$out", aside)}},
		{name: "protocol", end: end{policy: rule("ipproto tcp", aside)}, unaffected: link{to: v6}},
		{name: "type of service", end: end{policy: rule("tos 0x10", aside), socket: socket{TypeOfService: 0x10}}},
		{name: "source", end: end{policy: alias.and(rule("from 192.0.2.11", aside)), socket: socket{Source: source}}},
	} {
		t.Run("the client's "+c.name, func(t *testing.T) {
			l := link{client: c.end, to: c.to}
			r.apply(t, l)
			client, server := r.requireTCP(t, l, other, other)
			assertAside(t, client)
			assertNoRoCE(t, client, server)
			r.requireRDMA(t, c.unaffected, r.port+1)
		})
	}
	t.Run("the client's mark for another router on the same link", func(t *testing.T) {
		l := link{client: end{policy: rule("fwmark 7", "via 192.0.2.12"), socket: marked, root: true}, server: end{policy: alias}}
		r.apply(t, l)
		client, server := r.requireTCP(t, l, other, rdmanet.ReasonPlainPeer)
		assertNoRoCE(t, client, server)
		r.requireRDMA(t, link{}, r.port+1)
	})
	t.Run("the client's mark for a mapped address", func(t *testing.T) {
		detour := policy{
			"ip route add $gateway via $you table 100; ip rule add pref 100 fwmark 7 table 100",
			"ip rule del pref 100; ip route flush table 100",
		}
		unmarked := r.mapped(link{}, r.client.PlainAddr(), r.server.PlainAddr())
		l := unmarked
		l.client.policy, l.client.socket.Mark, l.client.root = detour, 7, true
		r.apply(t, l)
		client, server := r.requireTCP(t, l, other, rdmanet.ReasonPlainPeer)
		assertNoRoCE(t, client, server)
		r.requireRDMA(t, unmarked, r.port+1)
	})

	// These show only after the client has asked for RDMA.
	for name, e := range map[string]end{
		"firewall's mark": {policy: byMark.and(firewall("route hook output", "tcp $out"))},
		"cgroup's mark":   {policy: rule("fwmark 7", "via $gateway"), cgroup: "mark"},
	} {
		t.Run("the client's "+name, func(t *testing.T) {
			l := link{client: e, server: end{socket: socket{IPv4Only: true}}}
			r.apply(t, l)
			client, _ := r.requireTCP(t, l, other, other)
			assertAside(t, client)
			r.client.Run(t, forgetPathMTU)
			r.requireRDMA(t, link{}, r.port+1)
		})
	}
	for _, c := range []struct {
		name       string
		end        end
		to         netip.Addr
		unaffected link
	}{
		{name: "mark", end: end{policy: byMark, socket: marked, root: true}},
		{name: "mark on IPv6", end: end{policy: byMark6, socket: marked, root: true}, to: v6, unaffected: link{to: v6}},
		{name: "mark from the first packet", end: end{policy: byMark.and(inherit).and(firewall("filter hook input", "tcp $in"))}},
		{name: "cgroup's mark", end: end{policy: byMark, cgroup: "mark", socket: socket{IPv4Only: true}}},
		{name: "user", end: end{policy: rule("uidrange 1000-1000", aside)}, unaffected: asRoot},
		{name: "port", end: end{policy: rule("$out", aside)}},
	} {
		t.Run("the server's "+c.name, func(t *testing.T) {
			l := link{server: c.end, to: c.to}
			r.apply(t, l)
			_, server := r.requireTCP(t, l, other, other)
			assertAside(t, server)
			r.requireRDMA(t, c.unaffected, r.port+1)
		})
	}
	t.Run("the server's firewall's mark", func(t *testing.T) {
		l := link{server: end{policy: byMark.and(firewall("route hook output", "tcp $out"))}}
		r.apply(t, l)
		_, server := r.requireTCP(t, l, other, other)
		assertAside(t, server)
		r.server.Run(t, forgetPathMTU)
		r.requireRDMA(t, link{}, r.port+1)
	})

	t.Run("a rule that leads the same way", func(t *testing.T) {
		e := end{policy: rule("fwmark 7", "dev eth0"), socket: marked, root: true}
		l := link{client: e, server: e}
		r.apply(t, l)
		r.requireRDMA(t, l, r.port)
	})
	t.Run("the client's VRF", func(t *testing.T) {
		l := link{client: end{cgroup: "blue", policy: policy{
			`printf '%s\n' 'link add blue up type vrf table 100' 'link set eth1 master blue' "route add $you via $gateway vrf blue" | ip -batch -`,
			"ip link del blue",
		}}}
		r.apply(t, l)
		client, _ := r.requireTCP(t, l, rdmanet.ReasonSocketOption, other)
		assertAside(t, client)
		r.requireRDMA(t, link{}, r.port+1)
	})
}

// wireGuard joins the hosts, as 10.8.0.1 and 10.8.0.2, over the cable without RDMA.
var wireGuard = policy{
	`key() { printf '%32s' "key of host $1" | base64; }
	ip link add wg0 up type wireguard
	key $n | wg set wg0 listen-port 51820 private-key /dev/stdin peer $(key $m | wg pubkey) endpoint $gateway:51820 allowed-ips 0.0.0.0/0
	ip address add 10.8.0.$n/24 dev wg0`,
	"ip link del wg0",
}

func TestRDMAGetsRoundNoTunnel(t *testing.T) {
	r := newRig(t)
	const tunnel = rdmanet.ReasonTunnel
	r.apply(t, both(wireGuard))
	inner1, inner2 := netip.MustParseAddr("10.8.0.1"), netip.MustParseAddr("10.8.0.2")
	into := policy{"ip route add $you dev wg0 src $me", "ip route del $you dev wg0"}
	markedInto := end{policy: rule("fwmark 7", "dev wg0 src $me"), socket: marked, root: true}
	for _, c := range []struct {
		name             string
		link, unaffected link
	}{
		{name: "WireGuard's addresses", link: link{to: inner2}},
		{name: "the RDMA network's addresses", link: both(into), unaffected: link{to: r.server.Addr6()}},
		{name: "marked", link: link{client: markedInto, server: markedInto}},
	} {
		t.Run(c.name, func(t *testing.T) {
			r.apply(t, c.link)
			client, server := r.requireTCP(t, c.link, tunnel, tunnel)
			assertEncrypted(t, client, server)
			assertNoRoCE(t, client, server)
			r.requireRDMA(t, c.unaffected, r.port+1)
		})
	}
	t.Run("at the server alone", func(t *testing.T) {
		l := link{server: end{policy: rule("$out", "dev wg0")}}
		r.apply(t, l)
		_, server := r.requireTCP(t, l, tunnel, tunnel)
		assertEncrypted(t, server)
		r.requireRDMA(t, link{}, r.port+1)
	})
	t.Run("by the client's firewall", func(t *testing.T) {
		l := link{client: end{policy: rule("fwmark 7", "dev wg0").and(firewall("route hook output", "tcp $out"))}}
		r.apply(t, l)
		client, _ := r.requireTCP(t, l, tunnel, tunnel)
		assertEncrypted(t, client)
		r.client.Run(t, forgetPathMTU)
		r.requireRDMA(t, link{}, r.port+1)
	})
	t.Run("by the server's firewall", func(t *testing.T) {
		l := link{server: end{policy: rule("fwmark 7", "dev wg0").and(firewall("route hook output", "tcp $out"))}}
		r.apply(t, l)
		_, server := r.requireTCP(t, l, tunnel, tunnel)
		assertEncrypted(t, server)
		r.server.Run(t, forgetPathMTU)
		r.requireRDMA(t, link{}, r.port+1)
	})
	t.Run("a mapped address gets RDMA", func(t *testing.T) {
		l := r.mapped(link{}, inner1, inner2)
		r.apply(t, l)
		r.requireRDMA(t, l, r.port)
	})
}
