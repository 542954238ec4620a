package background

import (
	"fmt"
	"net/netip"
	"testing"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestRDMAEveryPairingOfModes(t *testing.T) {
	here, peer := lab.Guests(t)
	client, server := start(t, here, noStall), start(t, peer, noStall)
	g, all := group{client, server}, append([]rdmanet.Upgrade{plain}, modes...)
	for _, dialer := range all {
		for _, listener := range all {
			t.Run(fmt.Sprint(dialer, " to ", listener), func(t *testing.T) {
				addr := freshPort(peer.Addr())
				server.serve(t, order{Do: listen, Mode: listener, Addr: addr})
				client.dial(t, dialer, addr, 2)
				if dialer != plain && listener != plain {
					g.requireRDMA(t)
				} else {
					if dialer != plain {
						client.awaitReason(t, rdmanet.ReasonPlainPeer)
					} else if listener != plain {
						server.awaitReason(t, rdmanet.ReasonPlainPeer)
					}
					g.requireTCP(t, 6)
				}
				g.finish(t)
			})
		}
	}
	t.Run("on IPv6", func(t *testing.T) {
		addr := freshPort(peer.Addr6())
		server.serve(t, order{Do: listen, Mode: rdmanet.UpgradeBackground, Addr: addr})
		client.dial(t, rdmanet.UpgradeBackground, addr, 1)
		g.requireRDMA(t)
		g.finish(t)
	})
	client.awaitDoors(t, 0)
}

func crowd() int {
	if soaking {
		return 20
	}
	return 6
}

func TestRDMAAnotherProcessHasTheDoor(t *testing.T) {
	here, peer := lab.Guests(t)
	client, first, second := start(t, here, noStall), start(t, peer, noStall), start(t, peer, noStall)
	for _, mode := range modes {
		t.Run(fmt.Sprint("a hand-over in ", mode), func(t *testing.T) {
			g, addr := group{client, second}, freshPort(peer.Addr())
			old := first.do(t, order{Do: listen, Mode: mode, Addr: addr})
			second.serve(t, order{Do: inherit, Mode: mode, From: old.Socket})
			client.dial(t, mode, addr, crowd())
			g.requireRDMA(t)
			g.requireShared(t, 1, 1)

			first.do(t, order{Do: unlisten})
			client.dial(t, mode, addr, 1)
			g.requireRDMA(t)
			g.finish(t)
		})
		t.Run(fmt.Sprint("a shared port in ", mode), func(t *testing.T) {
			g, addr := group{client, first, second}, freshPort(peer.Addr())
			for _, p := range g[1:] {
				p.serve(t, order{Do: listen, Mode: mode, Addr: addr, Shared: true})
			}
			client.dial(t, mode, addr, crowd())
			for _, p := range g[1:] { // the kernel chooses by a hash
				for g.advance(t, 0); len(p.do(t, order{Do: look}).Streams) == 0; g.advance(t, 0) {
					client.dial(t, mode, addr, 1)
				}
			}
			g.requireRDMA(t)
			g.requireShared(t, 2, 3) // the door's holder may have called, and been called
			g.finish(t)
		})
	}
	client.awaitDoors(t, 0)
}

// translate has a client's connections to a virtual address go to a real one, as kube-proxy does.
func translate(t *testing.T, client lab.Host, virtual, to netip.AddrPort) {
	client.Change(t, fmt.Sprintf("nft 'table ip service { chain out { type nat hook output priority -100; ip daddr %v tcp dport %d dnat to %v; }; }'",
		virtual.Addr(), virtual.Port(), to), "nft delete table ip service")
}

func TestRDMAVirtualAddresses(t *testing.T) {
	here, peer := lab.Guests(t)
	client, server := start(t, here, noStall), start(t, peer, noStall)
	g, me := group{client, server}, here.Addr().String()
	for i, c := range []struct {
		name, addr, route string
		staysOnTCP        bool
	}{
		{name: "private, on the RDMA interface", addr: "10.96.0.1", route: "10.96.0.0/12 dev eth0"},
		{name: "private, by a gateway", addr: "10.96.0.2", route: "default via " + peer.Addr().String()},
		{name: "public, on the RDMA interface", addr: "203.0.113.1", route: "203.0.113.0/24 dev eth0"},
		{name: "public, by a gateway", addr: "203.0.113.2", route: "default via 192.0.2.254"},
		{name: "by the other interface", addr: "10.96.0.3", route: "default via " + peer.PlainAddr().String() + " src " + me},
		{name: "local", addr: "10.96.0.4", route: "local 10.96.0.4 dev lo src " + me},
		// The server sees a client on the network without RDMA, and answers there.
		{name: "from the other interface's address", addr: "10.96.0.5", route: "default via " + peer.PlainAddr().String(), staysOnTCP: true},
	} {
		for j, mode := range modes {
			if !soaking && i%len(modes) != j {
				continue
			}
			t.Run(fmt.Sprint(c.name, ", in ", mode), func(t *testing.T) {
				virtual, addr := netip.AddrPortFrom(netip.MustParseAddr(c.addr), 80), freshPort(peer.Addr())
				here.Change(t, "ip route add "+c.route, "ip route del "+c.route)
				translate(t, here, virtual, addr)
				server.serve(t, order{Do: listen, Mode: mode, Addr: addr})
				if client.dial(t, mode, virtual, 3); c.staysOnTCP {
					g.requireTCP(t, 15)
				} else {
					g.requireRDMA(t)
					if soaking {
						g.requireShared(t, 1, 1)
					}
				}
				g.finish(t)
			})
		}
	}
	client.awaitDoors(t, 0)
}
