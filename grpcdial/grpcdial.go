// Package grpcdial connects gRPC clients and servers through rdmanet.
//
// A client adds one option:
//
//	cc, err := grpc.NewClient(target, grpcdial.Option(), grpc.WithTransportCredentials(creds))
//
// A server swaps its listener:
//
//	l, err := grpcdial.Listen("tcp", address) // was net.Listen
//
// The dialer does what gRPC's own does: it follows HTTPS_PROXY and NO_PROXY,
// reaches Unix sockets, and switches on TCP keepalive with the system's periods.
// To learn a target's name, the package wraps gRPC's "dns" resolver. That changes
// nothing for a client with another dialer.
//
// gRPC shows a dialer none of the client's other options. So [grpc.WithNoProxy]
// and WithLocalDNSResolution have no effect on it, a proxy does not see the text of
// [grpc.WithUserAgent], and a keepalive's Timeout reaches the socket only through
// [UserTimeout].
package grpcdial

import (
	"context"
	"net"
	"reflect"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/go-rdma/rdma/rdmanet"
)

// Dialer returns a function for [grpc.WithContextDialer] that dials with
// rdmanet's defaults. Targets with the schemes unix and unix-abstract reach
// their Unix socket, as they do without it.
func Dialer() func(context.Context, string) (net.Conn, error) {
	return dialer{}.dial
}

// Option returns the option that makes a client dial with [Dialer].
func Option() grpc.DialOption {
	return WithDialer(nil)
}

// WithDialer is like [Option], but dials with d. A nil d means the defaults.
// Keepalive is as in gRPC, unless d sets it.
func WithDialer(d *rdmanet.Dialer) grpc.DialOption {
	return grpc.WithContextDialer(dialer{d}.dial)
}

// Inspect describes the connection that carries an RPC, given the context of
// its handler, of a server interceptor, or of a client's stream.
func Inspect(ctx context.Context) rdmanet.Info {
	p, _ := peer.FromContext(ctx)
	return InspectPeer(p)
}

// InspectPeer describes the connection to p, which a caller gets from the
// [grpc.Peer] call option. Ask while the connection is open. A peer that is nil
// or was never filled in gives TCP with [rdmanet.ReasonUnmanaged].
func InspectPeer(p *peer.Peer) rdmanet.Info {
	if p == nil {
		return rdmanet.InspectAddrs(nil, nil)
	}
	return rdmanet.InspectAddrs(p.LocalAddr, p.Addr)
}

type dialer struct{ base *rdmanet.Dialer }

// dial is handed to gRPC as a method value, by which [isOurs] knows it.
func (d dialer) dial(ctx context.Context, target string) (net.Conn, error) {
	var base rdmanet.Dialer
	if d.base != nil {
		base = *d.base
	}
	if base.Net.KeepAlive == 0 && !base.Net.KeepAliveConfig.Enable {
		base.Net.KeepAliveConfig = net.KeepAliveConfig{Enable: true, Idle: -1, Interval: -1, Count: -1}
	}
	network, address := split(target)
	if network == "tcp" && !isExempt(ctx) {
		proxy, err := proxyFor(address)
		if err != nil {
			return nil, err
		}
		if proxy != nil {
			c, err := dialThrough(ctx, &base, proxy, address)
			return dialed(c), err
		}
	}
	c, err := base.DialContext(ctx, network, address)
	return dialed(c), err
}

// isOurs reports whether f came from this package. All values of one method share their code.
func isOurs(f func(context.Context, string) (net.Conn, error)) bool {
	return reflect.ValueOf(f).Pointer() == reflect.ValueOf(dialer{}.dial).Pointer()
}

// split turns what grpc-go hands a custom dialer into package net's terms. A
// Unix socket comes as "unix://" and an absolute path, as "unix:" and a relative
// path or "@name", or as a name that starts with a zero byte. The path is no
// longer escaped, so it must not be parsed as a URL.
func split(target string) (network, address string) {
	if path, ok := strings.CutPrefix(target, "unix:"); ok {
		return "unix", strings.TrimPrefix(path, "//")
	}
	if strings.HasPrefix(target, "\x00") {
		return "unix", target
	}
	return "tcp", target
}
