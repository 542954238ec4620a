package lab

import (
	"fmt"
	"net/netip"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/go-rdma/rdma/internal/testkit/lab/site"
)

// roceV2Port is the UDP port of all RoCE version 2 traffic.
const roceV2Port = 4791

// filters numbers the nftables tables, so that cuts can overlap.
var filters atomic.Uint32

// CutRoCE drops the RoCE packets that reach the guest. TCP goes on.
func (h Host) CutRoCE(t testing.TB) (undo func()) {
	t.Helper()
	return h.filter(t, fmt.Sprintf("udp dport %d drop", roceV2Port))
}

// CutAll makes the guest silent on both networks: no packet gets in or out,
// and no sender is told so.
func (h Host) CutAll(t testing.TB) (undo func()) {
	t.Helper()
	// Outgoing packets are dropped on arrival, since a local drop is reported
	// to the sender. Neighbour discovery goes on for the same reason.
	const rules = "icmpv6 type { nd-neighbor-solicit, nd-neighbor-advert } accept; drop"
	in := h.filter(t, rules)
	out := guestHost(h.guest.Peer()).filter(t, rules)
	return func() {
		in()
		out()
	}
}

// Lossy drops a share of the packets, RoCE and TCP alike, that the guest sends
// on the RDMA network.
func (h Host) Lossy(t testing.TB, percent float64) (undo func()) {
	t.Helper()
	return h.Change(t,
		fmt.Sprintf("tc qdisc add dev %s root netem loss %f%%", site.RDMAInterface, percent),
		fmt.Sprintf("tc qdisc del dev %s root", site.RDMAInterface))
}

// SetMTU sets the MTU of the interface under the guest's RDMA device, whose
// own MTU follows.
func (h Host) SetMTU(t testing.TB, mtu int) (undo func()) {
	t.Helper()
	// An MTU below 1280 takes the IPv6 address away.
	return h.Change(t,
		fmt.Sprintf("ip link set %s mtu %d", site.RDMAInterface, mtu),
		fmt.Sprintf("ip link set %[1]s mtu %[2]d; ip address replace %[3]s dev %[1]s",
			site.RDMAInterface, site.MTU, h.guest.Prefix6()))
}

// AddAddress gives the guest one more address on its RDMA device.
func (h Host) AddAddress(t testing.TB, prefix netip.Prefix) (undo func()) {
	t.Helper()
	return h.Change(t,
		fmt.Sprintf("ip address add %s dev %s", prefix, site.RDMAInterface),
		fmt.Sprintf("ip address del %s dev %s", prefix, site.RDMAInterface))
}

// AddNamespace gives the guest a network namespace like a container's: it sees
// the RDMA device, but its only interface is a veth pair to the guest.
func (h Host) AddNamespace(t testing.TB) (name string, addr netip.Addr) {
	t.Helper()
	h.Change(t, `ip netns add pod
		ip link add pod type veth peer name eth0 netns pod
		ip address add 10.9.0.1/24 dev pod
		ip link set pod up
		printf '%s\n' 'address add 10.9.0.2/24 dev eth0' 'link set lo up' 'link set eth0 up' \
			'route add default via 10.9.0.1' | ip -n pod -batch -`,
		"ip link del pod; ip netns del pod")
	return "pod", netip.AddrFrom4([4]byte{10, 9, 0, 2})
}

// filter applies nftables rules to the packets that arrive by cable.
func (h Host) filter(t testing.TB, rules string) (undo func()) {
	t.Helper()
	table := fmt.Sprintf("table inet rdmalab%d", filters.Add(1))
	return h.Change(t,
		fmt.Sprintf("nft '%s { chain cut { type filter hook input priority 0; iifname lo accept; %s; }; }'", table, rules),
		"nft delete "+table)
}

// Change runs the shell command apply in the guest. It runs revert once: when
// undo is called, or at cleanup.
func (h Host) Change(t testing.TB, apply, revert string) (undo func()) {
	t.Helper()
	h.requireGuest(t)
	h.Run(t, apply)
	var once sync.Once
	undo = func() { once.Do(func() { h.Run(t, revert) }) }
	t.Cleanup(undo)
	return undo
}

// requireGuest keeps faults away from real machines.
func (h Host) requireGuest(t testing.TB) {
	t.Helper()
	if h.guest == 0 {
		t.Fatal("faults are for the hosts that lab.Guests returns")
	}
}
