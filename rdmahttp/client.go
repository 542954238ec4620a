package rdmahttp

import (
	"cmp"
	"context"
	"math"
	"net"
	"net/http"
	"reflect"
	"slices"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// NewClient returns a copy of [http.DefaultClient], as it is now, that dials with
// rdmanet. It has its own pool of connections, so make one and keep it.
//
// A dial costs more than on TCP. So unless the program has set MaxIdleConnsPerHost, one host
// may have all the idle connections that MaxIdleConns allows, where net/http keeps two.
//
// If the program has given the default client or transport a dial function of its own,
// or a RoundTripper that is no [http.Transport], that stays and makes the connections.
func NewClient() *http.Client {
	client := *http.DefaultClient
	if client.Transport == nil {
		client.Transport = http.DefaultTransport
	}
	if t, ok := client.Transport.(*http.Transport); ok {
		client.Transport = convert(t, nil)
	}
	return &client
}

// NewTransport returns a copy of [http.DefaultTransport], as it is now, that dials
// with d. If that is no [http.Transport], the copy is of the one that it replaced.
// Where d sets no timeout or keepalive, net/http's apply. It keeps idle connections
// as [NewClient] does.
//
// A nil d means rdmanet's defaults, or the dial function that the program has given
// the default transport. Its function for dialing TLS stays in either case.
func NewTransport(d *rdmanet.Dialer) *http.Transport {
	t, ok := http.DefaultTransport.(*http.Transport)
	if !ok {
		t = initial
	}
	return convert(t, d)
}

type dialFunc = func(ctx context.Context, network, address string) (net.Conn, error)

// initial is the default transport as the program starts, and initialDial its dial function.
var initial, initialDial = func() (*http.Transport, dialFunc) {
	if t, ok := http.DefaultTransport.(*http.Transport); ok {
		return t, t.DialContext
	}
	return &http.Transport{
		Proxy:                 http.ProxyFromEnvironment,
		DialContext:           withDefaults(new(rdmanet.Dialer)),
		ForceAttemptHTTP2:     true,
		MaxIdleConns:          100,
		IdleConnTimeout:       90 * time.Second,
		TLSHandshakeTimeout:   10 * time.Second,
		ExpectContinueTimeout: time.Second,
	}, nil
}()

func convert(original *http.Transport, d *rdmanet.Dialer) *http.Transport {
	t := original.Clone()
	// Clone has made the original settle whether it speaks HTTP/2. The copy has to be told,
	// since a DialContext switches that off. It then offers the protocols by itself, and
	// so offers no HTTP/2 if its owner switches that off.
	if t.TLSNextProto == nil && original.TLSNextProto["h2"] != nil {
		t.ForceAttemptHTTP2 = true
		if config := t.TLSClientConfig; config != nil {
			config.NextProtos = slices.DeleteFunc(slices.Clone(config.NextProtos),
				func(protocol string) bool { return protocol == "h2" || protocol == "http/1.1" })
		}
	}
	if t.MaxIdleConnsPerHost == 0 {
		t.MaxIdleConnsPerHost = cmp.Or(t.MaxIdleConns, math.MaxInt) // zero is no limit in all, but two for a host
	}
	switch {
	case d != nil:
		t.DialContext = withDefaults(d)
	case t.DialContext == nil && t.Dial == nil: //nolint:staticcheck // Programs still set Dial.
		t.DialContext = rdmanet.DialContext
	case t.DialContext != nil && same(t.DialContext, initialDial):
		t.DialContext = withDefaults(new(rdmanet.Dialer))
	}
	return t
}

// withDefaults dials with d, and with the default transport's timeout and keepalive where d has none.
func withDefaults(d *rdmanet.Dialer) dialFunc {
	return func(ctx context.Context, network, address string) (net.Conn, error) {
		d := *d
		d.Net.Timeout = cmp.Or(d.Net.Timeout, 30*time.Second)
		d.Net.KeepAlive = cmp.Or(d.Net.KeepAlive, 30*time.Second)
		return d.DialContext(ctx, network, address)
	}
}

// same reports whether f and g are copies of one value. Value.Pointer gives only their code,
// which the DialContext methods of all net.Dialers share. The Values hold the receiver too.
func same(f, g dialFunc) bool { return reflect.ValueOf(f) == reflect.ValueOf(g) }
