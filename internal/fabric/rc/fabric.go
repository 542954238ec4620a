package rc

import (
	"context"
	"fmt"
	"net/netip"
	"slices"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/pinned"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// Fabric is the RDMA transport on one provider's queue pairs.
type Fabric struct {
	Provider Provider
	Budget   *pinned.Budget
	// Queues overrides the depth of the ring's queues. Tests make them tiny.
	Queues Depth

	paths paths
}

// defaultQueues, with what set-up adds, fills queues of 64 entries.
var defaultQueues = Depth{Send: 63, Receive: 64 - setupReceives}

// Transport implements [fabric.Fabric].
func (f *Fabric) Transport() transport.Kind { return transport.RDMA }

// Knock implements [fabric.Fabric].
func (f *Fabric) Knock(ctx context.Context, t fabric.Target, s *settings.Settings) (fabric.Session, error) {
	remote, source := s.RDMAAddr(t.Addr.Addr()), s.RDMAAddr(t.Source)
	mapped := remote != t.Addr.Addr()
	if err := allow(t, remote, s.Destinations); err != nil {
		return nil, err
	}
	if remote.IsLoopback() || mapped == (source == t.Source) {
		source = netip.Addr{} // it is not on the network that remote is on
	}
	qp, err := f.Provider.Resolve(ctx, source, netip.AddrPortFrom(remote, t.Addr.Port()), options(s))
	if err != nil {
		return nil, err
	}
	session := newSession(f, qp, s, dialer)
	if err := session.Admit(ctx); err != nil {
		session.Close()
		return nil, err
	}
	return session, nil
}

// allow keeps connection requests away from hosts that the operator has not
// listed or, without a list, from the public Internet.
func allow(t fabric.Target, remote netip.Addr, listed []netip.Prefix) error {
	dialed := t.Addr.Addr()
	if len(listed) > 0 {
		if slices.ContainsFunc(listed, func(p netip.Prefix) bool { return p.Contains(dialed) || p.Contains(remote) }) {
			return nil
		}
		return reason.New(reason.NotAllowed, fmt.Sprintf("%v is not among the allowed destinations", dialed))
	}
	if t.Local || t.OnLink || remote != dialed || dialed.IsPrivate() || sharedAddressSpace.Contains(dialed) {
		return nil
	}
	return reason.New(reason.NotAllowed, fmt.Sprintf("%v is a public address beyond the local link", dialed))
}

// sharedAddressSpace is RFC 6598's range, which clusters often use for pods.
var sharedAddressSpace = netip.MustParsePrefix("100.64.0.0/10")

// Open implements [fabric.Fabric].
func (f *Fabric) Open(b fabric.Binding, s *settings.Settings) (fabric.Door, error) {
	addr := b.Addr.Addr()
	if !addr.IsUnspecified() {
		addr = s.RDMAAddr(addr)
	}
	l, err := f.Provider.Listen(netip.AddrPortFrom(addr, b.Addr.Port()), b.V6Only, options(s))
	if err != nil {
		return nil, err
	}
	return &door{Listener: l, fabric: f, settings: s}, nil
}

func options(s *settings.Settings) Options {
	o := Options{Devices: s.Devices, TypeOfService: s.TypeOfService, AckTimeout: s.AckTimeout}
	if o.AckTimeout == 0 {
		// Long enough that a queue in a busy switch sets off no retransmissions,
		// which would lengthen it. Short enough for one to come before the move.
		o.AckTimeout = s.StallTimeout / 2
	}
	return o
}

type door struct {
	Listener
	fabric   *Fabric
	settings *settings.Settings
}

func (d *door) Accept() (fabric.Session, error) {
	qp, err := d.Listener.Accept()
	if err != nil {
		return nil, err
	}
	return newSession(d.fabric, qp, d.settings, listener), nil
}

// What a connection pins.
const (
	// queueMemory is what cards lock for a queue pair of the default depth:
	// 64 sends of up to 256 bytes, a page of receives and a doorbell page.
	queueMemory = 24 * settings.KiB

	// minRing lets both sides write a few tens of KiB before either reads.
	minRing ringbuf.Size = 32 << 10
	// maxRing is 80 µs of traffic at 100 Gb/s, several round trips of a rack.
	maxRing ringbuf.Size = 1 << 20
	// budgetShare is the part of the remaining budget that one connection may
	// take. It fits more than 64 connections into 8 MiB.
	budgetShare = 40
)

// ringSize returns the size of ring that a new connection can afford.
func (f *Fabric) ringSize() ringbuf.Size {
	used, limit := f.Budget.Usage()
	size := maxRing
	for size > minRing && 2*settings.Size(size) > (limit-used)/budgetShare {
		size /= 2
	}
	return size
}
