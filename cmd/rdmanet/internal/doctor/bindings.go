package doctor

import (
	"net"
	"net/netip"
	"strconv"

	"github.com/go-rdma/rdma/verbs"
)

// binding is an interface with an IP address that rdma_cm takes to a device's port.
type binding struct {
	device, port string
	mtu          int // of RDMA packets
	netdev       string
	netdevMTU    int
}

// readBindings asks rdma_cm, which sends nothing for this. Sysfs has no MTU, and
// does not say which InfiniBand ports have an IP address.
func readBindings() []binding {
	channel, err := verbs.NewEventChannel()
	if err != nil {
		return nil
	}
	defer channel.Close()
	var found []binding
	links, _ := net.Interfaces()
	for _, link := range links {
		addrs, _ := link.Addrs()
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if err != nil || !prefix.Addr().IsGlobalUnicast() {
				continue
			}
			if b, ok := bind(channel, prefix.Addr()); ok {
				b.netdev, b.netdevMTU = link.Name, link.MTU
				found = append(found, b)
				break
			}
		}
	}
	return found
}

func bind(channel *verbs.EventChannel, addr netip.Addr) (binding, bool) {
	id, err := channel.NewID()
	if err != nil {
		return binding{}, false
	}
	defer id.Close()
	if id.Bind(netip.AddrPortFrom(addr, 0)) != nil || id.Context() == nil {
		return binding{}, false
	}
	info, err := id.Context().Port(id.DevicePort())
	return binding{device: id.Context().Name(), port: strconv.Itoa(int(id.DevicePort())), mtu: info.MTU}, err == nil
}
