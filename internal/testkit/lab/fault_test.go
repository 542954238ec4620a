package lab_test

import (
	"fmt"
	"net"
	"net/netip"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

const echoPort = 7007

var rpings atomic.Uint32

// startRping returns an rping server on h, and its port, once it listens.
func startRping(t testing.TB, h lab.Host, addr netip.Addr) (server *lab.Process, port string) {
	port = strconv.Itoa(7100 + int(rpings.Add(1)))
	server = h.Exec(t, lab.Options{}, "rping", "-s", "-a", addr.String(), "-p", port)
	h.Run(t, fmt.Sprintf("until rdma resource show cm_id | grep LISTEN | grep -q :%s; do sleep 0.1; done", port))
	return server, port
}

// rping reports whether RDMA carries data from one host to addr on another.
func rping(t *testing.T, from, to lab.Host, addr netip.Addr, limit time.Duration) bool {
	server, port := startRping(t, to, addr)
	defer server.Kill()
	seconds := fmt.Sprint(limit.Seconds())
	client := from.Exec(t, lab.Options{}, "timeout", seconds, "rping", "-c", "-v", "-C", "3", "-a", addr.String(), "-p", port)
	return client.Wait(t) == nil && client.Output() != ""
}

// How long to wait for what should come, and for what should not.
const (
	patient = time.Minute
	briefly = 2 * time.Second
)

func startEcho(t *testing.T, h lab.Host, addrs ...netip.Addr) {
	var args []string
	for _, addr := range addrs {
		args = append(args, netip.AddrPortFrom(addr, echoPort).String())
	}
	require.Equal(t, "ready", h.Start(t, "udp-echo", lab.Options{Args: args}).Line(t))
}

// echoes sends n datagrams, and counts the answers until a pause of limit.
func echoes(t *testing.T, addr netip.Addr, n int, limit time.Duration) int {
	c, err := net.DialUDP("udp", nil, net.UDPAddrFromAddrPort(netip.AddrPortFrom(addr, echoPort)))
	require.NoError(t, err)
	defer c.Close()
	for range n {
		_, err := c.Write([]byte("ping"))
		require.NoError(t, err)
	}
	for got := range n {
		require.NoError(t, c.SetReadDeadline(time.Now().Add(limit)))
		if _, err := c.Read(make([]byte, 8)); err != nil {
			var timeout net.Error
			require.ErrorAs(t, err, &timeout)
			require.True(t, timeout.Timeout(), "not silence: %v", err)
			return got
		}
	}
	return n
}

func TestRDMAHostsReachEachOther(t *testing.T) {
	here, peer := lab.RDMAHosts(t)
	assert.True(t, rping(t, here, peer, peer.Addr(), patient))

	found, err := site.DeviceAddr()
	require.NoError(t, err)
	assert.Equal(t, here.Addr(), found)
}

func TestRDMAOnlyOneNetworkHasADevice(t *testing.T) {
	here, peer := lab.Guests(t)
	assert.True(t, rping(t, here, peer, peer.Addr6(), patient))

	startEcho(t, peer, peer.PlainAddr())
	assert.Equal(t, 1, echoes(t, peer.PlainAddr(), 1, patient))
	p := here.Exec(t, lab.Options{}, "rping", "-c", "-C", "1", "-a", peer.PlainAddr().String())
	require.Error(t, p.Wait(t))
	assert.Regexp(t, "ADDR_ERROR|No such device", p.Stderr())
}

func TestRDMACutRoCELeavesOtherTraffic(t *testing.T) {
	here, peer := lab.Guests(t)
	startEcho(t, peer, peer.Addr())
	undo := peer.CutRoCE(t)
	assert.False(t, rping(t, here, peer, peer.Addr(), 2*briefly))
	assert.Equal(t, 1, echoes(t, peer.Addr(), 1, patient))
	undo()
	assert.True(t, rping(t, here, peer, peer.Addr(), patient))
}

func TestRDMACutAllSilencesAHost(t *testing.T) {
	_, peer := lab.Guests(t)
	addrs := []netip.Addr{peer.Addr(), peer.Addr6(), peer.PlainAddr()}
	startEcho(t, peer, addrs...)
	undo := peer.CutAll(t)
	for _, addr := range addrs {
		assert.Zero(t, echoes(t, addr, 1, briefly/2), addr)
	}
	assert.Equal(t, "guest2", peer.Run(t, "uname -n"))
	undo()
	for _, addr := range addrs {
		assert.Equal(t, 1, echoes(t, addr, 1, patient), addr)
	}
}

func TestRDMALossyDropsAShare(t *testing.T) {
	_, peer := lab.Guests(t)
	startEcho(t, peer, peer.Addr())
	require.Equal(t, 100, echoes(t, peer.Addr(), 100, patient))
	undo := peer.Lossy(t, 50)
	assert.InDelta(t, 50, echoes(t, peer.Addr(), 100, briefly), 35)
	undo()
	assert.Equal(t, 100, echoes(t, peer.Addr(), 100, patient))
}

func TestRDMARemoveDevice(t *testing.T) {
	here, peer := lab.Guests(t)
	addBack := peer.RemoveDevice(t)
	assert.Empty(t, peer.Run(t, "ls /sys/class/infiniband"))
	addBack()

	t.Run("in use", func(t *testing.T) {
		holder := peer.Exec(t, lab.Options{}, "ibv_asyncwatch")
		require.Contains(t, holder.Line(t), "async event FD")
		server, _ := startRping(t, peer, peer.Addr())
		peer.RemoveDevice(t)
		assert.Error(t, peer.Exec(t, lab.Options{}, "ibv_devinfo").Wait(t))
		assert.Eventually(t, func() bool { return server.Stderr() != "" }, patient, time.Second/10)
		assert.Contains(t, server.Stderr(), "device removal")
	})
	assert.True(t, rping(t, here, peer, peer.Addr(), patient))
}

func TestRDMASetMTUReachesTheDevice(t *testing.T) {
	here, _ := lab.Guests(t)
	undo := here.SetMTU(t, 1200)
	assert.Regexp(t, `active_mtu:\s+1024`, here.Run(t, "ibv_devinfo"))
	undo()
	assert.Regexp(t, `active_mtu:\s+4096`, here.Run(t, "ibv_devinfo"))
	assert.Contains(t, here.Run(t, "ip address"), here.Addr6().String())
}

func TestRDMAAddAddress(t *testing.T) {
	here, peer := lab.Guests(t)
	extra := netip.MustParsePrefix("192.0.2.77/24")
	undo := peer.AddAddress(t, extra)
	assert.True(t, rping(t, here, peer, extra.Addr(), patient))
	undo()
	assert.NotContains(t, peer.Run(t, "ip address"), extra.String())
}

func TestRDMAGuestsLoadModulesOnDemand(t *testing.T) {
	here, _ := lab.Guests(t)
	out := here.Run(t, `unshare --net sh -ec '
		ip link add v0 type veth peer name v1
		ip link add d0 type dummy
		nft "table ip t { chain c { type nat hook output priority 0; tcp dport 80 dnat to 127.0.0.1:81; }; }"
		cat /proc/modules'`)
	for _, module := range []string{"veth", "dummy", "nft_nat", "tcp_diag", "mptcp_diag"} {
		assert.Contains(t, out, module)
	}
}
