package sim

import (
	"net"
	"net/netip"
	"sync"
	"syscall"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
)

// Backlog is the number of requests that wait for Accept. More are refused with
// the code Busy.
const Backlog = 1024

type listener struct {
	device  *Device
	addr    netip.AddrPort
	v6Only  bool
	options rc.Options

	changed  sync.Cond
	requests []*queuePair
	err      error // why it is closed or lost
}

// Listen implements [rc.Provider].
func (d *Device) Listen(local netip.AddrPort, v6Only bool, o rc.Options) (rc.Listener, error) {
	n := d.net
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := d.admit(Listen, nil, o); err != nil {
		return nil, err
	}
	if local.Port() == 0 {
		local = netip.AddrPortFrom(local.Addr(), n.nextPort())
	}
	l := &listener{device: d, addr: local, v6Only: v6Only, options: o}
	l.changed.L = &n.mu
	for other := range n.listeners {
		if other.covers(local) || other.err == nil && l.covers(other.addr) {
			return nil, reason.Wrap(reason.SetupFailed, "binding "+local.String(), syscall.EADDRINUSE)
		}
	}
	n.listeners[l] = struct{}{}
	return l, nil
}

// covers reports whether requests for addr come to l.
func (l *listener) covers(addr netip.AddrPort) bool {
	own, asked := l.addr.Addr(), addr.Addr()
	switch {
	case l.err != nil || l.addr.Port() != addr.Port():
		return false
	case !own.IsUnspecified():
		return own == asked
	}
	return own.Is4() == asked.Is4() || own.Is6() && !l.v6Only
}

func (l *listener) Accept() (rc.QueuePair, error) {
	n := l.device.net
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := l.device.called(Accept, nil); err != nil {
		l.shut(err)
	}
	for l.err == nil && len(l.requests) == 0 {
		l.changed.Wait()
	}
	if l.err != nil {
		return nil, l.err
	}
	q := l.requests[0]
	l.requests = l.requests[1:]
	return q, nil
}

func (l *listener) Port() uint16 { return l.addr.Port() }

func (l *listener) Close() {
	n := l.device.net
	n.mu.Lock()
	defer n.mu.Unlock()
	l.shut(reason.Wrap(reason.SetupFailed, "accepting", net.ErrClosed))
	delete(n.listeners, l)
	n.changed.Broadcast()
}

// shut frees the port and turns the waiting requests down.
func (l *listener) shut(err error) {
	if l.err != nil {
		return
	}
	l.err = err
	for _, q := range l.requests {
		q.refuse(reason.PlainPeer)
		q.state = destroyed
		delete(q.net.pairs, q)
	}
	l.requests = nil
	l.changed.Broadcast()
}
