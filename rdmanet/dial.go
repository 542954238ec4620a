package rdmanet

import (
	"context"
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/shell"
)

// In a program that `rdmanet go` has built, this copy of the library serves package net too.
func init() { shell.TakeOver() } //nolint:gochecknoinits // package net cannot import it

// Dialer holds options for dialing. The zero value is ready to use.
type Dialer struct {
	// Net makes the TCP connection that every connection has. Its timeout and
	// deadline cover the whole set-up, and its keepalive finds a silent host.
	Net net.Dialer
	// Config holds the settings of the faster transports.
	Config Config
}

// Dial is [net.Dial] on the best transport that reaches the address.
func Dial(network, address string) (net.Conn, error) {
	return new(Dialer).Dial(network, address)
}

// DialTimeout is [Dial] with a time limit.
func DialTimeout(network, address string, timeout time.Duration) (net.Conn, error) {
	return (&Dialer{Net: net.Dialer{Timeout: timeout}}).Dial(network, address)
}

// DialContext is [Dial] with a context. The connection outlives the context.
func DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	return new(Dialer).DialContext(ctx, network, address)
}

// Dial is [Dial] with the dialer's options.
func (d *Dialer) Dial(network, address string) (net.Conn, error) {
	return d.DialContext(context.Background(), network, address)
}

// DialContext is [DialContext] with the dialer's options.
func (d *Dialer) DialContext(ctx context.Context, network, address string) (net.Conn, error) {
	if !accelerated(network) {
		return d.Net.DialContext(ctx, network, address)
	}
	s, err := d.Config.resolve()
	if err != nil {
		return nil, &net.OpError{Op: "dial", Net: network, Err: err}
	}
	return process.Dialer.Dial(shell.Bare(ctx), &d.Net, s, network, address)
}

func accelerated(network string) bool {
	return network == "tcp" || network == "tcp4" || network == "tcp6"
}
