package fallback

import (
	"context"
	"errors"
	"syscall"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// knock returns a session through the best door, or sets the reason for none.
func (a *attempt) knock(ctx context.Context, raw syscall.RawConn) (fabric.Session, fabric.Target) {
	route, err := a.route(raw)
	if err != nil {
		a.why = reason.Of(err)
		return nil, route
	}
	for _, f := range a.Fabrics {
		a.kind = f.Transport()
		if !a.settings.Transports.Has(a.kind) || a.kind == transport.SharedMemory && !route.Local {
			continue
		}
		session, why := a.knockAt(ctx, f, raw, &route)
		if why == nil {
			a.why = nil
			return session, route
		}
		if a.why == nil {
			a.why = why
		}
		// A local server without a Unix door is all but sure to be a plain one,
		// and asking the RDMA device too would slow down every dial to it.
		if why.Code == reason.PlainPeer && a.mayFallBack() {
			break
		}
	}
	if a.why == nil {
		a.why = reason.New(reason.Disabled, "the server is on another host, and rdma is switched off")
	}
	return nil, route
}

func (a *attempt) route(raw syscall.RawConn) (fabric.Target, error) {
	if a.controlled() {
		if err := sock.CheckDialer(raw); err != nil {
			return fabric.Target{}, err
		}
	}
	if !a.target.IsValid() || a.target.Addr().Zone() != "" {
		return fabric.Target{}, reason.New(reason.NoRoute, "an address with a zone is reached by TCP only")
	}
	if err := a.ports.check(); err != nil {
		return fabric.Target{}, err
	}
	return sock.RouteFrom(a.source, a.target)
}

// controlled reports whether the program has had the socket in its hands.
func (d *dial) controlled() bool { return d.base.Control != nil || d.base.ControlContext != nil }

func (a *attempt) knockAt(ctx context.Context, f fabric.Fabric, raw syscall.RawConn, route *fabric.Target) (fabric.Session, *reason.Error) {
	if why := a.Ledger.Drained(a.kind); why != nil {
		return nil, why
	}
	if why := a.misses.skip(a.endpoint()); why != nil && a.mayFallBack() {
		return nil, why
	}
	if a.kind == transport.RDMA {
		return a.knockAtHost(ctx, f, raw, route)
	}
	session, err := f.Knock(ctx, *route, a.settings) // which answers at once
	if err != nil {
		return nil, reason.Of(err)
	}
	if err := session.Affordable(); err != nil {
		session.Close()
		return nil, reason.Of(err)
	}
	return session, nil
}

// knockAtHost knocks across the network, where there may be no answer.
func (a *attempt) knockAtHost(ctx context.Context, f fabric.Fabric, raw syscall.RawConn, route *fabric.Target) (fabric.Session, *reason.Error) {
	host := hostOf(a.kind, a.settings.RDMAAddr(a.target.Addr()))
	queued, cancel, _ := a.step(ctx)
	defer cancel()
	done, busy := a.turns.take(queued, host)
	if busy == nil {
		defer done()
	}
	if why, due := a.misses.recall(host); why != nil && a.mayFallBack() {
		if due {
			go a.retry(f, *route, host)
		}
		return nil, why
	}
	if busy != nil {
		return nil, busy
	}

	step, cancel, wait := a.step(ctx)
	defer cancel()
	session, err := a.knockIfRouted(step, f, raw, route)
	if err == nil {
		a.misses.forget(host)
		return session, nil
	}
	why := knockFailure(err)
	if why.Code == reason.NoAnswer && ctx.Err() == nil {
		a.missed = host
		if a.misses.add(host, why) && wait < a.settings.SetupTimeout {
			go a.retry(f, *route, host) // it may only have needed more time than this dial had
		}
	}
	return nil, why
}

// knockIfRouted knocks unless TCP is going to take another way than the fabric,
// and corrects the route's source by the socket's options.
//
// Without a Control function, only a cgroup's program can have set any. They are
// then read after the knock, so that a dial to a plain server does not pay for it.
func (a *attempt) knockIfRouted(ctx context.Context, f fabric.Fabric, raw syscall.RawConn, route *fabric.Target) (_ fabric.Session, err error) {
	var early syscall.RawConn
	if a.controlled() {
		early = raw
	}
	if *route, err = f.CheckDial(early, *route, a.settings); err != nil {
		return nil, err
	}
	session, err := f.Knock(ctx, *route, a.settings)
	if err != nil || a.controlled() {
		return session, err
	}
	if err = sock.CheckDialer(raw); err == nil {
		*route, err = f.CheckDial(raw, *route, a.settings)
	}
	if err != nil {
		session.Close()
		return nil, err
	}
	return session, nil
}

func knockFailure(err error) *reason.Error {
	why := reason.Of(err)
	if why.Code == reason.SetupFailed && errors.Is(err, context.DeadlineExceeded) {
		return &reason.Error{Code: reason.NoAnswer, Cause: why.Cause}
	}
	return why
}

// retry knocks at a host that was silent, at no dial's expense.
func (d *dial) retry(f fabric.Fabric, route fabric.Target, host destination) {
	ctx, cancel := context.WithTimeout(context.Background(), d.settings.SetupTimeout)
	defer cancel()
	session, err := f.Knock(ctx, route, d.settings)
	if err == nil {
		session.Close()
	}
	if err == nil || knockFailure(err).Code == reason.PlainPeer {
		d.misses.forget(host)
	}
}
