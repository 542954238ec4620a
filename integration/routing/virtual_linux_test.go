package routing

import (
	"net/netip"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/rdmanet"
)

// service has the client reach the server's address by a virtual one with the given route.
// It clamps the MSS, since a socket does not learn the MTU of IPsec that follows translation.
func (l link) service(route string) link {
	l.client.policy = l.client.policy.and(policy{
		"ip route add " + route + `; nft -f - <<-END
			table ip service {
				chain out { type nat hook output priority -100; ip daddr 10.96.0.1 dnat to $you; }
				chain clamp { type filter hook input priority 0; tcp flags & syn == syn tcp option maxseg size set 1200; }
			}
		END`,
		"ip route del " + route + "; nft delete table ip service",
	})
	l.busy = true
	return l.at(netip.MustParseAddr("10.96.0.1"))
}

// The socket's own route is that of the virtual address, and shows nothing of the real one's.
func TestRDMAGetsRoundNoPolicyBehindAVirtualAddress(t *testing.T) {
	r := newRig(t)
	r.apply(t, both(wireGuard))
	const ipsec, tunnelled = rdmanet.ReasonIPsec, rdmanet.ReasonTunnel
	into := policy{"ip route add $you dev wg0 src $me", "ip route del $you dev wg0"}
	sends := keysOnly.and(policy{apply: "ip xfrm policy add src $me dst $you proto tcp $out dir out tmpl proto esp"})
	outer := policy{"ip address add 10.1.0.$n/24 dev eth0", "ip address del 10.1.0.$n/24 dev eth0"}.and(states("tunnel", "10.1.0.$n", "10.1.0.$m"))
	sendsInside := outer.and(routeWith("mtu 1400")).and(policy{
		apply: "ip xfrm policy add src $me dst $you proto tcp $out dir out tmpl src 10.1.0.$n dst 10.1.0.$m proto esp mode tunnel",
	})
	takesInside := outer.and(policy{
		apply: "ip xfrm policy add src $you dst $me proto tcp $in dir in tmpl src 10.1.0.$m dst 10.1.0.$n proto esp mode tunnel",
	})
	for where, route := range map[string]string{"remote": "10.96.0.1 via 192.0.2.254", "local": "local 10.96.0.1 dev lo src $me"} {
		t.Run(where+", no policy", func(t *testing.T) {
			l := link{}.service(route)
			r.apply(t, l)
			r.requireRDMA(t, l, r.port)
		})
		for _, c := range []struct {
			name           string
			client, server policy
			why            rdmanet.ReasonCode
			plainAt        string // the end whose packets nothing hides
		}{
			{"WireGuard", into, into, tunnelled, ""},
			{"WireGuard at the client alone", into, policy{}, tunnelled, "server"},
			{"IPsec", sends, sends, ipsec, ""},
			{"IPsec at the client alone", sends, keysOnly, ipsec, "server"},
			{"IPsec at the server alone", keysOnly, sends, ipsec, "client"},
			{"an IPsec tunnel behind a route's MTU", sendsInside, takesInside, rdmanet.ReasonRouteUnknown, "server"},
		} {
			if where == "local" && c.plainAt != "server" {
				continue // the server sees no difference
			}
			t.Run(where+", "+c.name, func(t *testing.T) {
				l := link{client: end{policy: c.client}, server: end{policy: c.server}}.service(route)
				r.apply(t, l)
				client, server := r.connect(t, l, r.port)
				assert.Equal(t, c.why, server.Code, server.Reason)
				for name, s := range map[string]side{"client": client, "server": server} {
					assert.Equal(t, rdmanet.TCP.String(), s.Transport)
					if assert.Zero(t, s.sent[rdmaLink].SecretOnRoCE, "payload on RDMA"); name != c.plainAt {
						assertEncrypted(t, s)
					}
				}
				r.client.Run(t, forgetPathMTU)
			})
		}
	}
}
