package forward

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"strconv"

	"github.com/go-rdma/rdma/rdmanet"
)

// Side is where a forwarder listens or dials.
type Side struct {
	Address string
	// Accelerated selects package rdmanet. Otherwise it is package net, which
	// neither opens a door nor calls one.
	Accelerated bool
	// Unix makes Address the path of a Unix socket, or after an @ its abstract name.
	Unix bool
}

// String gives the side as the command line has it.
func (s Side) String() string {
	switch {
	case s.Accelerated:
		return "rdmanet://" + s.Address
	case s.Unix:
		return "unix:" + s.Address
	}
	return s.Address
}

func (s Side) listen(ctx context.Context) (net.Listener, error) {
	switch {
	case s.Accelerated:
		return new(rdmanet.ListenConfig).Listen(ctx, "tcp", s.Address)
	case s.Unix:
		return listenUnix(s.Address)
	}
	return new(net.ListenConfig).Listen(ctx, "tcp", s.Address)
}

func (s Side) dial(ctx context.Context) (net.Conn, error) {
	switch {
	case s.Accelerated:
		return rdmanet.DialContext(ctx, "tcp", s.Address)
	case s.Unix:
		return dialUnix(ctx, s.Address)
	}
	return new(net.Dialer).DialContext(ctx, "tcp", s.Address)
}

// ErrLoop is the error of a forwarder that would dial itself without end.
var ErrLoop = errors.New("the target is the forwarder's own address; want another host or port")

// leadsTo reports whether a dial would reach the listener with the given address.
func (s Side) leadsTo(ctx context.Context, listener net.Addr) bool {
	own, err := netip.ParseAddrPort(listener.String())
	host, port, _ := net.SplitHostPort(s.Address)
	if err != nil || s.Unix || port != strconv.Itoa(int(own.Port())) {
		return false
	}
	targets := []netip.Addr{netip.IPv4Unspecified()}
	if host != "" {
		targets, _ = net.DefaultResolver.LookupNetIP(ctx, "ip", host) // the name may come later
	}
	return slices.ContainsFunc(targets, func(target netip.Addr) bool {
		target = target.Unmap()
		if own.Addr().IsUnspecified() {
			return target.IsLoopback() || target.IsUnspecified() || isLocal(target)
		}
		return target == own.Addr() || target.IsUnspecified() && own.Addr().IsLoopback()
	})
}

func isLocal(addr netip.Addr) bool {
	local, _ := net.InterfaceAddrs()
	return slices.ContainsFunc(local, func(a net.Addr) bool {
		prefix, err := netip.ParsePrefix(a.String())
		return err == nil && prefix.Addr() == addr
	})
}
