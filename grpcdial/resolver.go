package grpcdial

import (
	"context"
	"fmt"
	"net"
	"slices"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/resolver"
)

// gRPC resolves a target's name before it calls a custom dialer, but the name decides
// about the proxy. One dial option cannot bring both a dialer and a resolver, so the
// resolver is registered, which gRPC allows only during initialization.
func init() {
	dns := resolver.Get("dns")
	if _, ok := dns.(resolver.AuthorityOverrider); !ok { // the wrapper would hide that method
		resolver.Register(dnsBuilder{dns})
	}
}

// proxyResolvesNames says whether the gRPC in this program leaves names to the proxy.
// Before 1.71 it resolves them itself, and applies NO_PROXY to the addresses.
var proxyResolvesNames = func() bool {
	var minor int
	_, _ = fmt.Sscanf(grpc.Version, "1.%d", &minor)
	return minor >= 71
}()

type dnsBuilder struct{ resolver.Builder }

func (b dnsBuilder) Build(target resolver.Target, cc resolver.ClientConn, options resolver.BuildOptions) (resolver.Resolver, error) {
	name, ok := withPort(target.Endpoint())
	if !ok || !isOurs(options.Dialer) {
		return b.Builder.Build(target, cc, options)
	}
	proxy, err := proxyFor(name)
	switch {
	case err != nil:
		return nil, err
	case proxy == nil:
		return b.Builder.Build(target, exempting{cc}, options)
	case proxyResolvesNames:
		// An error asks for the name to be resolved again, which would give the same.
		_ = cc.UpdateState(resolver.State{Addresses: []resolver.Address{{Addr: name}}})
		return unresolved{}, nil
	}
	return b.Builder.Build(target, cc, options)
}

// withPort completes a target's name as the dns resolver does. It is false for
// a name that the resolver refuses.
func withPort(name string) (string, bool) {
	host, port, err := net.SplitHostPort(name)
	if err != nil {
		if host, port, err = net.SplitHostPort(name + ":443"); err != nil {
			return net.JoinHostPort(name, "443"), net.ParseIP(name) != nil
		}
	}
	if host == "" {
		host = "localhost"
	}
	return net.JoinHostPort(host, port), name != "" && port != ""
}

// unresolved is the resolver of a name that the proxy resolves.
type unresolved struct{}

func (unresolved) ResolveNow(resolver.ResolveNowOptions) {}
func (unresolved) Close()                                {}

// exempt is the key of the attribute that keeps an address away from the proxy.
type exempt struct{}

// isExempt reports whether the address of the dial with this context has that attribute.
func isExempt(ctx context.Context) bool {
	return credentials.ClientHandshakeInfoFromContext(ctx).Attributes.Value(exempt{}) != nil
}

// exempting gives that attribute to the addresses of a name that has no proxy.
type exempting struct{ resolver.ClientConn }

func (e exempting) UpdateState(state resolver.State) error {
	state.Addresses = exempted(state.Addresses)
	state.Endpoints = slices.Clone(state.Endpoints)
	for i := range state.Endpoints {
		state.Endpoints[i].Addresses = exempted(state.Endpoints[i].Addresses)
	}
	return e.ClientConn.UpdateState(state)
}

func exempted(addresses []resolver.Address) []resolver.Address {
	addresses = slices.Clone(addresses)
	for i := range addresses {
		addresses[i].Attributes = addresses[i].Attributes.WithValue(exempt{}, true)
	}
	return addresses
}
