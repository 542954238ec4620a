package routing

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/go-rdma/rdma/rdmanet"
)

const key = "aead 'rfc4106(gcm(aes))' 0x0102030405060708090a0b0c0d0e0f1011121314 128"

// states gives a host the keys for ESP between two addresses, and no policy.
func states(mode, here, there string) policy {
	return policy{
		fmt.Sprintf(`ip -batch - <<-END
			xfrm state add src %[2]s dst %[3]s proto esp spi $port$n mode %[1]s %[4]s
			xfrm state add src %[3]s dst %[2]s proto esp spi $port$m mode %[1]s %[4]s
		END`, mode, here, there, key),
		`printf 'xfrm %s flush\n' policy state | ip -batch -`,
	}
}

// transport encrypts the packets between two addresses that the selectors match.
func transport(here, there, out, in string) policy {
	return states("transport", here, there).and(policy{apply: fmt.Sprintf(`ip -batch - <<-END
		xfrm policy add src %[1]s dst %[2]s %[3]s dir out tmpl proto esp
		xfrm policy add src %[2]s dst %[1]s %[4]s dir in tmpl proto esp
	END`, here, there, out, in)})
}

// tunnel encrypts the server's port on the RDMA network, between two outer addresses.
func tunnel(here, there string) policy {
	return states("tunnel", here, there).and(policy{apply: fmt.Sprintf(`ip -batch - <<-END
		xfrm policy add src $me dst $you proto tcp $out dir out tmpl src %[1]s dst %[2]s proto esp mode tunnel
		xfrm policy add src $you dst $me proto tcp $in dir in tmpl src %[2]s dst %[1]s proto esp mode tunnel
	END`, here, there)})
}

func routeWith(attributes string) policy {
	return policy{"ip route add $you dev eth0 " + attributes, "ip route del $you dev eth0"}
}

func both(p policy) link { return link{client: end{policy: p}, server: end{policy: p}} }

func (l link) at(addr netip.Addr) link {
	l.to = addr
	return l
}

var (
	onePort   = transport("$me", "$you", "proto tcp $out", "proto tcp $in")
	keysOnly  = states("transport", "$me", "$you")
	widePlain = policy{"ip link set eth1 mtu 9000", "ip link set eth1 mtu 1500"}
)

func TestRDMAGetsRoundNoIPsecPolicy(t *testing.T) {
	r := newRig(t)
	v4, v6 := r.server.Addr(), r.server.Addr6()
	outer := policy{"ip address add 10.1.0.$n/24 dev eth0", "ip address del 10.1.0.$n/24 dev eth0"}
	for _, c := range []struct {
		name  string
		link  link
		other netip.Addr // where another port is outside the policy
	}{
		{"one port", both(onePort), v4},
		{"all TCP", both(transport("$me", "$you", "proto tcp", "proto tcp")), v6},
		{"all protocols", both(transport("$me", "$you", "", "")), v6},
		{"one port on IPv6", both(transport("$me6", "$you6", "proto tcp $out", "proto tcp $in")).at(v6), v6},
		{"all protocols on IPv6", both(transport("$me6", "$you6", "", "")).at(v6), v4},
		{"a route with an MTU", both(onePort.and(routeWith("mtu 4180"))), v4},
		{"tunnel mode", both(tunnel("$me", "$you")), v4},
		// In the next two, the socket has the MTU of its route.
		{"tunnel mode behind a route's MTU", both(outer.and(tunnel("10.1.0.$n", "10.1.0.$m")).and(routeWith("mtu 1400"))), v6},
		{"tunnel mode over a wider link", both(widePlain.and(tunnel("$plain", "$gateway"))), v4},
	} {
		t.Run(c.name, func(t *testing.T) {
			r.apply(t, c.link)
			client, server := r.requireTCP(t, c.link, rdmanet.ReasonIPsec, rdmanet.ReasonIPsec)
			assertEncrypted(t, client, server)
			r.requireRDMA(t, link{to: c.other}, r.port+1)
		})
	}

	sends := keysOnly.and(policy{apply: "ip xfrm policy add src $me dst $you proto tcp $out dir out tmpl proto esp"})
	for name, encrypts := range map[string]end{
		"the host's policy": {policy: sends},
		"a socket's policy": {policy: keysOnly, socket: socket{IPsec: true, IPv4Only: true}, root: true},
	} {
		t.Run(name+" at the client alone", func(t *testing.T) {
			l := link{client: encrypts, server: end{policy: keysOnly}}
			r.apply(t, l)
			client, _ := r.requireTCP(t, l, rdmanet.ReasonIPsec, rdmanet.ReasonIPsec)
			assertEncrypted(t, client)
			r.requireRDMA(t, link{}, r.port+1)
		})
		t.Run(name+" at the server alone", func(t *testing.T) {
			l := link{client: end{policy: keysOnly}, server: encrypts}
			r.apply(t, l)
			_, server := r.requireTCP(t, l, rdmanet.ReasonIPsec, rdmanet.ReasonIPsec)
			assertEncrypted(t, server)
			r.requireRDMA(t, link{}, r.port+1)
		})
	}

	t.Run("a tunnel that a fixed MSS hides", func(t *testing.T) {
		l := both(widePlain.and(tunnel("$plain", "$gateway")).and(routeWith("advmss 4160")))
		r.apply(t, l)
		client, server := r.requireTCP(t, l, rdmanet.ReasonRouteUnknown, rdmanet.ReasonRouteUnknown)
		assertEncrypted(t, client, server)
	})
	t.Run("Multipath TCP", func(t *testing.T) {
		l := both(onePort)
		l.client.socket.Multipath = true
		r.apply(t, l)
		client, server := r.requireTCP(t, l, rdmanet.ReasonRouteUnknown, rdmanet.ReasonRouteUnknown)
		assertEncrypted(t, client, server)
	})

	t.Run("a fixed MSS is no policy", func(t *testing.T) {
		l := link{client: end{socket: socket{MaxSegment: 1200}}, server: end{policy: routeWith("advmss 1000")}}
		r.apply(t, l)
		r.requireRDMA(t, l, r.port)
	})
	t.Run("IPv6's own MTU is no policy", func(t *testing.T) {
		const mtu = " >/proc/sys/net/ipv6/conf/eth0/mtu"
		l := both(policy{"echo 4190" + mtu, "echo 4200" + mtu}).at(v6)
		r.apply(t, l)
		r.requireRDMA(t, l, r.port)
	})
	t.Run("a mapped address gets RDMA", func(t *testing.T) {
		l := r.mapped(both(transport("$plain", "$gateway", "", "")), r.client.PlainAddr(), r.server.PlainAddr())
		r.apply(t, l)
		r.requireRDMA(t, l, r.port)
	})
}

// mapped makes a connection between two addresses that both ends map to the RDMA network.
func (r *rig) mapped(l link, client, server netip.Addr) link {
	l.client.socket.Map = map[netip.Addr]netip.Addr{client: r.client.Addr(), server: r.server.Addr()}
	l.server.socket.Map = l.client.socket.Map
	return l.at(server)
}
