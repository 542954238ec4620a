package fallback

import (
	"cmp"
	"context"
	"errors"
	"net/netip"
	"strings"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// attempt is the part of a dial that goes to one address. It has one of hint, remote and why.
type attempt struct {
	*dial
	target netip.AddrPort
	wait   time.Duration // what is left of the dial's patience

	hint   *peer.Hint
	remote chan *peer.Member // takes the connection to the goroutine that calls over the network
	why    *reason.Error

	leaveHost func() // set if the attempt keeps requests to its host going
}

// targetOf returns where the kernel will connect, given what the hook is told.
func targetOf(network, address string, source netip.Addr) netip.AddrPort {
	if strings.HasPrefix(address, ":") {
		address = "0.0.0.0" + address
	}
	target, _ := netip.ParseAddrPort(address)
	ip := target.Addr().Unmap()
	if ip.IsUnspecified() && source.Is4() && !source.IsUnspecified() {
		ip = source
	} else if ip.IsUnspecified() {
		ip = sock.Loopback(network == "tcp4")
	}
	if !ip.IsLinkLocalUnicast() {
		ip = ip.WithZone("") // the kernel ignores it
	}
	return netip.AddrPortFrom(ip, target.Port())
}

// backoff is that of a server or host that has let a dial wait in vain.
var backoff = peer.Backoff{First: time.Second, Longest: 30 * time.Second}

// start gives the hint at the best door that will take it.
func (a *attempt) start(ctx context.Context, raw syscall.RawConn) {
	route, err := a.route(raw)
	if err != nil {
		a.why = reason.Of(err)
		return
	}
	if why, due := a.misses.Recall(a.target); why != nil && a.mayFallBack() {
		if a.wait = min(a.wait, briefWait); !due {
			a.wait = 0
		}
	}
	for _, t := range a.Engine.Transports {
		if !a.settings.Transports.Has(t.Kind()) {
			continue
		}
		door, err := t.Locate(raw, route, a.settings)
		if errors.Is(err, link.ErrUnused) {
			continue
		}
		why := a.Engine.Ledger.Drained(t.Kind())
		if why == nil && err != nil {
			why = reason.Of(err)
		} else if why == nil {
			why = a.try(ctx, t, door)
		}
		if why == nil {
			return
		}
		// A local server without a Unix door is all but sure to be a plain one,
		// and asking the RDMA device too would slow down every dial to it.
		plain := why.Code == reason.PlainPeer && route.Local
		if a.why = cmp.Or(a.why, why); (plain || why.Code == reason.NotBusy || why.Code == reason.Wrapped) && a.mayFallBack() {
			break
		}
	}
	a.why = peer.WhyNoDoor(a.why, route, a.settings)
}

var errFastOpen = reason.New(reason.NotBusy, "TCP_FASTOPEN_CONNECT delays the connection until it has data")

func (a *attempt) route(raw syscall.RawConn) (sock.Target, error) {
	if sock.Unsupported != nil {
		return sock.Target{}, sock.Unsupported
	}
	source := a.base.Local
	if a.base.Prepared {
		if err := sock.CheckDevice(raw); err != nil {
			return sock.Target{}, err
		}
		bound, fastOpen := sock.Preparation(raw)
		if fastOpen {
			return sock.Target{}, errFastOpen
		}
		if !bound.Addr().IsUnspecified() {
			source = bound
		}
	}
	return peer.Route(raw, source, a.target)
}

func (a *attempt) try(ctx context.Context, t link.Transport, door link.Address) *reason.Error {
	if t.Kind() == transport.RDMA {
		return a.tryRemote(ctx, t, door)
	}
	began := time.Now()
	ctx, cancel := context.WithTimeout(ctx, min(a.wait, a.settings.SetupTimeout))
	defer cancel()
	hint, err := a.Engine.Hint(ctx, t, door, a.settings)
	if a.wait -= time.Since(began); err != nil {
		return reason.Of(err)
	}
	a.hint = hint
	return nil
}

// tryRemote goes across the network, where there may be no answer, so it goes on in the
// background when the dial can wait no longer.
func (a *attempt) tryRemote(ctx context.Context, t link.Transport, door link.Address) *reason.Error {
	host := netip.AddrPortFrom(door.Remote.Addr(), 0)
	var wanted context.Context
	wanted, a.leaveHost = a.hosts.join(host.Addr())
	if why, due := a.misses.Recall(host); why != nil && a.mayFallBack() {
		if due {
			go func() {
				_ = a.ask(wanted, host, func(ctx context.Context) error { return peer.Probe(ctx, t, door, a.settings) })
			}()
		}
		return why
	}
	hinted, local := make(chan struct{}), a.why
	a.remote = make(chan *peer.Member, 1)
	go func() {
		var hint *peer.Hint
		why := a.ask(wanted, host, func(ctx context.Context) (err error) {
			hint, err = a.Engine.Hint(ctx, t, door, a.settings)
			return err
		})
		close(hinted)
		switch m := <-a.remote; {
		case why == nil && m != nil:
			hint.Call(m)
		case why == nil:
			hint.Cancel()
		case m != nil:
			m.StayOnTCP(cmp.Or(local, why))
		case why.Code == reason.NoAnswer:
			a.misses.Forget(host) // a host that is down says nothing about what it offers when it is up
		}
	}()
	a.await(ctx, hinted)
	return nil
}

// ask sends a request to a host, and remembers whether it has answered.
func (a *attempt) ask(wanted context.Context, host netip.AddrPort, request func(context.Context) error) *reason.Error {
	ctx, cancel := context.WithTimeout(wanted, a.settings.SetupTimeout)
	defer cancel()
	err := request(ctx)
	if err == nil {
		a.misses.Forget(host)
		return nil
	}
	why := peer.Unanswered(err)
	switch {
	case wanted.Err() != nil: // it has not had its time
	case why.Code == reason.NoAnswer:
		a.misses.Add(host, why, backoff)
	case why.Code == reason.PlainPeer:
		a.misses.Forget(host)
	}
	return why
}

// call gives the attempt its connection, or nil if it has made none.
func (a *attempt) call(m *peer.Member) {
	if a.leaveHost != nil && m != nil {
		m.AfterClose(a.leaveHost)
	} else if a.leaveHost != nil {
		a.leaveHost()
	}
	switch {
	case a.remote != nil:
		a.remote <- m
	case a.hint != nil && m != nil:
		a.hint.Call(m)
	case a.hint != nil:
		a.hint.Cancel()
	case m != nil:
		m.StayOnTCP(a.why)
	}
}

// lesson is what a connection keeps of its attempt, to tell later dials.
type lesson struct {
	misses    *peer.Misses
	target    netip.AddrPort
	abandoned atomic.Bool // the dial was cancelled, which says nothing of the server
}

// learn hears of the connection's path. Dials do not wait for a server that has let a
// call run out of time, until it answers one. They still make their calls. Now and then
// one waits briefly, since short connections end before any answer.
func (l *lesson) learn(why *reason.Error) {
	if l.abandoned.Load() {
		return
	}
	if why != nil && (why.Code == reason.NotSeen || why.Code == reason.NoAnswer) {
		l.misses.Add(l.target, why, backoff)
	} else {
		l.misses.Forget(l.target)
	}
}

// await waits for done with what is left of the dial's patience.
func (a *attempt) await(ctx context.Context, done <-chan struct{}) { a.awaitEither(ctx, done, nil) }

// awaitEither is await that other ends too. It reports whether done is closed.
func (a *attempt) awaitEither(ctx context.Context, done, other <-chan struct{}) bool {
	if !isClosed(done) && a.wait > 0 {
		began, timer := time.Now(), time.NewTimer(a.wait)
		defer timer.Stop()
		select {
		case <-done:
		case <-other:
		case <-timer.C:
		case <-ctx.Done():
		}
		a.wait -= time.Since(began)
	}
	return isClosed(done)
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}
