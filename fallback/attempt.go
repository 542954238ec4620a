package fallback

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/handshake"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// deadlineShare is the part of the caller's remaining time that one step of
// set-up may take, which leaves most of it to TCP.
const deadlineShare = 4

// attempt is the part of a dial that goes to one address.
type attempt struct {
	*dial
	target netip.AddrPort
	kind   transport.Kind
	ends   fabric.Ends

	offer       *handshake.Offer // while set-up goes on
	bound       bool             // the socket's port is counted in ports
	keepOnClose func()           // if bound, restores its linger option
	why         *reason.Error    // once set-up has failed
	spoiled     bool             // the server may not take the connection for a plain one
	missed      destination      // the host that this attempt found silent, if any
}

// targetOf returns where the kernel will connect, given what the hook is told.
func targetOf(network, address string, source netip.Addr) netip.AddrPort {
	if strings.HasPrefix(address, ":") {
		address = "0.0.0.0" + address
	}
	target, _ := netip.ParseAddrPort(address)
	ip := target.Addr().Unmap()
	if ip.IsUnspecified() && source.Is4() {
		ip = source
	} else if ip.IsUnspecified() {
		ip = sock.Loopback(network == "tcp4")
	}
	if !ip.IsLinkLocalUnicast() {
		ip = ip.WithZone("") // the kernel ignores it
	}
	return netip.AddrPortFrom(ip, target.Port())
}

// made reports whether the connection with these ends is the attempt's.
func (a *attempt) made(ends fabric.Ends) bool {
	if a.bound {
		return ends.Local == a.ends.Local
	}
	return ends.Remote == a.target
}

// step returns the context for one step of set-up, and how long that may take.
func (a *attempt) step(ctx context.Context) (context.Context, context.CancelFunc, time.Duration) {
	wait := a.settings.SetupTimeout
	if deadline, ok := ctx.Deadline(); ok && a.mayFallBack() {
		wait = min(wait, time.Until(deadline)/deadlineShare)
	}
	ctx, cancel := context.WithTimeout(ctx, wait)
	return ctx, cancel, wait
}

// start finds a door and announces the connection there. It fails only where
// package net would have.
func (a *attempt) start(ctx context.Context, raw syscall.RawConn) error {
	session, target := a.knock(ctx, raw)
	source := a.source
	if session == nil && !source.IsValid() {
		return nil
	}
	if !source.IsValid() {
		source = netip.AddrPortFrom(target.Source, 0)
	}
	source, err := sock.Bind(raw, source)
	if session == nil {
		return err
	}
	if err != nil {
		session.Close()
		if a.source.IsValid() {
			return err
		}
		a.why = reason.Wrap(reason.Busy, "finding a free port (net.ipv4.ip_local_port_range)", err)
		return nil
	}

	a.ports.take()
	a.keepOnClose = sock.ResetOnClose(raw) // or a dial that is given up would leave the port in TIME_WAIT
	a.bound, a.ends = true, fabric.Ends{Local: source, Remote: a.target}
	a.offer = handshake.NewOffer(session, a.ends)
	a.try(ctx, a.offer.Announce)
	return nil
}

func (a *attempt) endpoint() destination { return destination{kind: a.kind, addr: a.target} }

// finish returns the link, or nil with the reason set.
func (a *attempt) finish(ctx context.Context, tcp *net.TCPConn) (link fabric.Link) {
	if a.bound {
		a.keepOnClose()
	}
	if a.offer == nil {
		return nil
	}
	a.try(ctx, func(step context.Context) (err error) {
		if sock.Ends(tcp) != a.ends {
			return errRedirected
		}
		link, err = a.offer.Finish(step, tcp)
		return err
	})
	if link != nil {
		a.misses.forget(a.endpoint())
	}
	return link
}

var errRedirected = reason.New(reason.NotSeen, "the kernel connected to another address than the one dialed")

// costlyWait is how long a step must take to fail for its server to be avoided.
const costlyWait = 100 * time.Millisecond

// try runs one step of set-up, and withdraws if that fails.
func (a *attempt) try(ctx context.Context, run func(context.Context) error) {
	began := time.Now()
	step, cancel, _ := a.step(ctx)
	defer cancel()
	err := run(step)
	if err == nil {
		return
	}
	offer := a.offer
	if a.offer, a.why = nil, reason.Of(err); a.why.Code == reason.PathFailed {
		a.why = &reason.Error{Code: reason.SetupFailed, Cause: a.why.Cause} // nothing has moved
	}
	if ctx.Err() != nil {
		offer.Close()
		a.spoiled = true
		return
	}
	// A server that gives its reason is working, however slowly, and the next
	// connection to it may be routed otherwise.
	if !offer.Declined() && !route.IsVerdict(a.why.Code) && time.Since(began) >= min(costlyWait, a.settings.SetupTimeout) {
		a.misses.add(a.endpoint(), a.why)
	}
	step, cancel, _ = a.step(ctx)
	defer cancel()
	a.spoiled = !offer.Withdraw(step, a.why.Code)
}

// abandon ends an attempt whose socket has been closed.
func (a *attempt) abandon() {
	if a.offer != nil {
		a.offer.Close()
	}
	if a.bound {
		a.ports.release(false)
	}
}
