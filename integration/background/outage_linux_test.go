package background

import (
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/rdmanet"
)

// longOutage outlasts the prompt tries that a stream spends on a plain peer.
const longOutage = 40 * time.Second

// service returns a virtual address for a server's, which only the acceptor's call gets past.
func service(t *testing.T, client lab.Host, addr netip.AddrPort) netip.AddrPort {
	const route = "203.0.113.0/24 via 192.0.2.254"
	virtual := netip.MustParseAddrPort("203.0.113.9:80")
	client.Change(t, "ip route add "+route, "ip route del "+route)
	translate(t, client, virtual, addr)
	return virtual
}

func TestRDMAStreamsThatBeganDuringAnOutage(t *testing.T) {
	here, peer := lab.Guests(t)
	client, server := start(t, here, noStall), start(t, peer, noStall)
	g := group{client, server}
	drained := func(p process) func(*testing.T) func() {
		return func(t *testing.T) func() {
			p.do(t, order{Do: drain})
			return func() { p.do(t, order{Do: resume}) }
		}
	}
	for _, c := range []struct {
		name  string
		begin func(*testing.T) (repair func())
		knows process
		why   rdmanet.ReasonCode
	}{
		{"a cut", func(t *testing.T) func() { return peer.CutRoCE(t) }, client, ""},
		{"a drained server", drained(server), server, rdmanet.ReasonDrained},
		{"a drained client", drained(client), client, rdmanet.ReasonDrained},
	} {
		t.Run(c.name, func(t *testing.T) {
			addr := freshPort(peer.Addr())
			virtual := service(t, here, addr)
			repair := c.begin(t)
			server.serve(t, order{Do: listen, Mode: rdmanet.UpgradeBackground, Addr: addr})
			for _, mode := range modes {
				client.dial(t, mode, addr, 1)
			}
			if c.why == "" {
				client.awaitReason(t, rdmanet.ReasonNoAnswer)
			}
			for _, mode := range modes {
				client.dial(t, mode, virtual, 1)
			}
			if g.requireTCP(t, 10); c.why != "" {
				c.knows.awaitReason(t, c.why)
			}
			if soaking {
				time.Sleep(longOutage)
			}
			repair()
			repaired := time.Now()
			g.requireRDMA(t)
			t.Logf("on RDMA after %v", time.Since(repaired).Round(100*time.Millisecond))
			g.finish(t)
		})
	}
}

func TestRDMAStreamsThatTheAcceptorCalledForReturn(t *testing.T) {
	here, peer := lab.Guests(t)
	const stall = 3 * time.Second
	client, server := start(t, here, stall), start(t, peer, stall)
	g, addr := group{client, server}, freshPort(peer.Addr())
	virtual := service(t, here, addr)
	server.serve(t, order{Do: listen, Mode: rdmanet.UpgradeBackground, Addr: addr})
	for _, mode := range modes {
		client.dial(t, mode, virtual, 1)
	}
	g.requireRDMA(t)
	cuts := []lab.Host{here}
	if soaking {
		cuts = append(cuts, peer)
	}
	for round, at := range cuts {
		repair := at.CutRoCE(t)
		for _, p := range g {
			p.awaitReason(t, rdmanet.ReasonPathFailed)
		}
		g.advance(t, 2)
		g.requireTCP(t, 3)
		repair()
		g.requireRDMA(t)
		for _, p := range g {
			p.await(t, "a return", func(_ int, s streamState) bool { return s.Returns > round })
		}
	}
	g.requireShared(t, 1, 1)
	g.finish(t)
}

// countRequests counts the connection requests of rdma_cm that reach a guest: packets to
// queue pair 1 whose management datagram has the attribute 0x10.
func countRequests(t *testing.T, h lab.Host) (count func() int) {
	h.Change(t, "nft 'table inet requests { chain count { type filter hook prerouting priority -500; "+
		"udp dport 4791 @th,104,24 1 @th,352,16 0x10 counter; }; }'", "nft delete table inet requests")
	return func() int {
		n, err := strconv.Atoi(regexp.MustCompile(`packets (\d+)`).FindStringSubmatch(h.Run(t, "nft list table inet requests"))[1])
		require.NoError(t, err)
		return n
	}
}

func TestRDMAPlainClientsCostFewRequests(t *testing.T) {
	here, peer := lab.Guests(t)
	client, server := start(t, here, noStall), start(t, peer, noStall)
	g, busy := group{client, server}, 3*time.Second
	if soaking {
		busy = longOutage
	}
	const streams, triesOfAStream = 4, 20
	for _, silent := range []bool{false, true} {
		t.Run(fmt.Sprint("silent ", silent), func(t *testing.T) {
			addr, requests := freshPort(peer.Addr()), countRequests(t, here)
			if silent {
				here.CutRoCE(t)
			}
			server.serve(t, order{Do: listen, Mode: rdmanet.UpgradeBackground, Addr: addr})
			began := time.Now()
			client.dial(t, plain, addr, streams)
			eventually(t, "a request", func() (string, bool) { return "none", requests() > 0 })
			time.Sleep(busy)
			g.requireTCP(t, 1)
			server.awaitReason(t, rdmanet.ReasonPlainPeer)
			n, most := requests(), streams*triesOfAStream
			if silent { // for the host, with a pause that doubles from a second
				most = 1
				for pause := time.Second; pause < time.Since(began); pause *= 2 {
					most++
				}
			}
			t.Logf("%d requests for %d streams in %v", n, streams, time.Since(began).Round(time.Second))
			assert.LessOrEqual(t, n, most)
			g.finish(t)
		})
	}
}
