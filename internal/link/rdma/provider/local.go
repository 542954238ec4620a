package provider

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"syscall"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// bind returns an ID on a usable device's address.
func (p *Provider) bind(local netip.AddrPort, o rc.Options) (*verbs.ID, error) {
	id, _, err := p.bindToPort(local, o)
	return id, err
}

// bindToPort is bind that also describes the device's port.
func (p *Provider) bindToPort(local netip.AddrPort, o rc.Options) (_ *verbs.ID, port verbs.PortInfo, _ error) {
	id, err := p.newID()
	if err != nil {
		return nil, port, err
	}
	if err = id.Bind(local); err != nil {
		code := reason.NoRoute
		// The kernel gives one error for an address that is not this host's
		// and for a port that a wildcard listener has.
		if errors.Is(err, syscall.EADDRNOTAVAIL) && local.Port() != 0 && p.canBind(local.Addr(), o) {
			code = reason.Busy
		}
		err = explain(fmt.Sprintf("binding to %v on an RDMA device", local), err, code)
	} else {
		port, err = usable(id, o)
	}
	if err != nil {
		_ = id.Close()
		return nil, port, err
	}
	return id, port, nil
}

func (p *Provider) canBind(addr netip.Addr, o rc.Options) bool {
	id, err := p.bind(netip.AddrPortFrom(addr, 0), o)
	if err == nil {
		_ = id.Close()
	}
	return err == nil
}

// bindHome returns an ID on any usable device, with an address of the family
// asked for if there is one. The kernel's own choice for a loopback address is
// its first device, usable or not, and a GID that RoCE cannot route.
func (p *Provider) bindHome(v4 bool, o rc.Options) (*verbs.ID, error) {
	if addr := p.home.Load(); addr != nil && addr.Is4() == v4 {
		if id, err := p.bind(netip.AddrPortFrom(*addr, 0), o); err == nil {
			return id, nil
		}
	}
	addrs := hostAddrs()
	rank := func(a netip.Addr) (n int) {
		if a.Is4() != v4 {
			n += 2
		}
		if a.IsLinkLocalUnicast() {
			n++
		}
		return n
	}
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return cmp.Compare(rank(a), rank(b)) })
	why := error(errNoAddress)
	for _, addr := range addrs {
		id, err := p.bind(netip.AddrPortFrom(addr, 0), o)
		if err == nil {
			p.home.Store(&addr)
			return id, nil
		}
		why = moreTelling(why, err)
	}
	return nil, why
}

var errNoAddress = reason.New(reason.NoRoute, "no RDMA device of this host has an IP address")

// moreTelling picks the reason to report after trying several addresses, most
// of which are on no RDMA device.
func moreTelling(sofar, next error) error {
	if reason.Of(next).Code == reason.NoRoute {
		return sofar
	}
	return next
}

// hostAddrs lists the addresses of the interfaces that are up, loopback aside.
func hostAddrs() []netip.Addr {
	var found []netip.Addr
	links, _ := net.Interfaces()
	for _, link := range links {
		if link.Flags&(net.FlagUp|net.FlagLoopback) != net.FlagUp {
			continue
		}
		addrs, _ := link.Addrs()
		for _, a := range addrs {
			prefix, err := netip.ParsePrefix(a.String())
			if err != nil {
				continue
			}
			addr := prefix.Addr()
			if addr.IsLinkLocalUnicast() {
				addr = addr.WithZone(link.Name)
			}
			found = append(found, addr)
		}
	}
	return found
}
