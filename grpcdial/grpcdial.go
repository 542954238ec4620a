// Package grpcdial connects gRPC clients through rdmanet.
//
// A client adds one option:
//
//	cc, err := grpc.NewClient(target, grpcdial.Option(), grpc.WithTransportCredentials(creds))
//
// A server needs no option: it serves a listener from [rdmanet.Listen].
//
// The dialer follows HTTPS_PROXY and NO_PROXY. grpc-go resolves a target's name
// before any custom dialer sees it, so if NO_PROXY lists names, only a target of
// the form passthrough:///name:port goes through the proxy. grpc-go sets
// TCP_USER_TIMEOUT only on connections that are plain TCP.
package grpcdial

import (
	"context"
	"net"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/peer"

	"github.com/go-rdma/rdma/rdmanet"
)

// Dialer returns a function for [grpc.WithContextDialer] that dials with
// rdmanet's defaults. Targets with the schemes unix and unix-abstract reach
// their Unix socket, as they do without it.
func Dialer() func(context.Context, string) (net.Conn, error) {
	return contextDialer(nil)
}

// Option returns the option that makes a client dial with [Dialer].
func Option() grpc.DialOption {
	return WithDialer(nil)
}

// WithDialer is like [Option], but dials with d. A nil d means the defaults.
func WithDialer(d *rdmanet.Dialer) grpc.DialOption {
	return grpc.WithContextDialer(contextDialer(d))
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

func contextDialer(d *rdmanet.Dialer) func(context.Context, string) (net.Conn, error) {
	if d == nil {
		d = new(rdmanet.Dialer)
	}
	return func(ctx context.Context, target string) (net.Conn, error) {
		network, address := split(target)
		if network == "tcp" {
			proxy, err := proxyFor(address)
			if err != nil {
				return nil, err
			}
			if proxy != nil {
				return dialThrough(ctx, d, proxy, address)
			}
		}
		return d.DialContext(ctx, network, address)
	}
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
