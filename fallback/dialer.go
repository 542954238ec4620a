// Package fallback is the dial side: it tries the paths to a server in order,
// remembers those that cost time and led nowhere, and gives the reason when a
// connection ends up on TCP.
//
// Programs use package rdmanet, which is built on this one.
package fallback

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// Dialer holds what dials share. It must not be copied after its first use.
type Dialer struct {
	Fabrics []fabric.Fabric // the best first
	Ledger  *ledger.Ledger

	misses misses
	turns  turns
	ports  ports
}

// dial is one call of Dial.
//
// Package net resolves the name, races the addresses and connects, so all of that
// and its errors are as usual. The door is tried from net.Dialer's control hook,
// which runs for each address between making the socket and connecting it.
type dial struct {
	*Dialer
	base             *net.Dialer
	settings         *settings.Settings
	network, address string
	source           netip.AddrPort // base.LocalAddr, which the hook binds

	mu       sync.Mutex
	attempts []*attempt
	over     bool // a hook that comes now has lost the race
}

// Dial connects on "tcp", "tcp4" or "tcp6".
func (d *Dialer) Dial(ctx context.Context, base *net.Dialer, s *settings.Settings, network, address string) (net.Conn, error) {
	call := &dial{Dialer: d, base: base, settings: s, network: network, address: address}
	if why := call.prepare(); why != nil {
		return call.dialPlain(ctx, address, why)
	}
	if deadline := call.deadline(); !deadline.IsZero() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, deadline)
		defer cancel()
	}
	tcp, err := call.connect(ctx)
	a := call.settle(tcp, err)
	if err != nil {
		return nil, err
	}
	return call.finish(ctx, tcp, a)
}

// prepare returns a reason if no address can get a faster transport.
func (d *dial) prepare() *reason.Error {
	if d.settings.Transports == transport.SetOf(transport.TCP) {
		return reason.SwitchedOff
	}
	if sock.Unsupported != nil || d.base.LocalAddr == nil {
		return sock.Unsupported
	}
	d.source = sock.AddrPort(d.base.LocalAddr)
	ip := d.source.Addr()
	if !ip.IsValid() || ip.IsUnspecified() || ip.Zone() != "" || d.network != "tcp" && d.network != networkOf(ip) {
		return reason.New(reason.SocketOption, "LocalAddr has a zone or names no address")
	}
	return nil
}

func (d *dial) mayFallBack() bool { return d.settings.Transports.Has(transport.TCP) }

func networkOf(ip netip.Addr) string {
	if ip.Is4() {
		return "tcp4"
	}
	return "tcp6"
}

func (d *dial) deadline() time.Time {
	deadline := d.base.Deadline
	if d.base.Timeout != 0 {
		if t := time.Now().Add(d.base.Timeout); deadline.IsZero() || t.Before(deadline) {
			return t
		}
	}
	return deadline
}

func (d *dial) connect(ctx context.Context) (*net.TCPConn, error) {
	hooked, network := *d.base, d.network
	hooked.ControlContext = d.control
	if d.source.IsValid() {
		// Package net would bind after the hook, too late to learn the port.
		hooked.LocalAddr, network = nil, networkOf(d.source.Addr())
	}
	c, err := hooked.DialContext(ctx, network, d.address)
	if op, ok := errors.AsType[*net.OpError](err); ok && d.source.IsValid() {
		op.Net, op.Source = d.network, d.base.LocalAddr
	}
	tcp, _ := c.(*net.TCPConn)
	return tcp, err
}

// control is the hook.
func (d *dial) control(ctx context.Context, network, address string, raw syscall.RawConn) (err error) {
	switch {
	case d.base.ControlContext != nil:
		err = d.base.ControlContext(ctx, network, address, raw)
	case d.base.Control != nil:
		err = d.base.Control(network, address, raw)
	}
	if err != nil {
		return err
	}
	a := &attempt{dial: d, target: targetOf(network, address, d.source.Addr())}
	if err := a.start(ctx, raw); err != nil {
		return err
	}
	d.mu.Lock()
	late := d.over || ctx.Err() != nil
	if !late {
		d.attempts = append(d.attempts, a)
	}
	d.mu.Unlock()
	if late {
		a.abandon()
		return endedError(ctx, network, address)
	}
	return nil
}

// endedError returns package net's own cause for a dial whose context has ended.
// It would connect before it looked at the context again.
func endedError(ctx context.Context, network, address string) error {
	ctx, cancel := context.WithCancel(ctx)
	cancel()
	_, err := new(net.Dialer).DialContext(ctx, network, address)
	return errors.Unwrap(err)
}

// settle returns the attempt that made the connection, and ends the others.
func (d *dial) settle(tcp *net.TCPConn, err error) (winner *attempt) {
	d.mu.Lock()
	d.over = true
	attempts := d.attempts
	d.mu.Unlock()
	for i := len(attempts) - 1; i >= 0; i-- {
		a := attempts[i]
		if tcp != nil && winner == nil && a.made(sock.Ends(tcp)) {
			winner = a
			continue
		}
		a.abandon()
		// A host that is down says nothing about what it offers when it is up.
		if err != nil && !errors.Is(err, syscall.ECONNREFUSED) {
			d.misses.forget(a.missed)
		}
	}
	if winner == nil {
		winner = &attempt{dial: d, why: errRedirected}
	}
	return winner
}

// finish turns the TCP connection into the best that the attempt allows.
func (d *dial) finish(ctx context.Context, tcp *net.TCPConn, a *attempt) (net.Conn, error) {
	if link := a.finish(ctx, tcp); link != nil {
		return conn.New(conn.Config{
			Network: d.network, Lifeline: tcp, Link: link, Settings: d.settings, Ledger: d.Ledger,
			Released: d.ports.release,
		}), nil
	}
	if !a.spoiled {
		if a.bound {
			d.ports.release(true)
		}
		return d.plain(tcp, a.why)
	}
	sock.Reset(tcp)
	d.ports.release(false)
	// If the context has ended, this gives package net's error for that.
	return d.dialPlain(ctx, tcp.RemoteAddr().String(), a.why)
}

func (d *dial) dialPlain(ctx context.Context, address string, why *reason.Error) (net.Conn, error) {
	c, err := d.base.DialContext(ctx, d.network, address)
	if tcp, ok := c.(*net.TCPConn); ok {
		return d.plain(tcp, why)
	}
	return c, err
}

func (d *dial) plain(tcp *net.TCPConn, why *reason.Error) (net.Conn, error) {
	if !d.mayFallBack() {
		_ = tcp.Close()
		return nil, &net.OpError{
			Op: "dial", Net: d.network, Source: d.base.LocalAddr, Addr: tcp.RemoteAddr(),
			Err: fmt.Errorf("tcp is not among the allowed transports: %w", why),
		}
	}
	d.Ledger.Plain(tcp, cmp.Or(why, reason.SwitchedOff))
	return tcp, nil
}
