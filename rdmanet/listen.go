package rdmanet

import (
	"context"
	"net"

	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/shell"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/listener"
)

// ListenConfig holds options for listening. The zero value is ready to use.
type ListenConfig struct {
	// Net makes the TCP listener.
	Net net.ListenConfig
	// Config holds the settings of the faster transports.
	Config Config
}

// Listen is [net.Listen] for clients on every transport. A transport that cannot
// be offered is no error: [Stats] lists it, and it is tried again later.
//
// The listener also has the SetDeadline and SyscallConn methods of *net.TCPListener.
func Listen(network, address string) (net.Listener, error) {
	return new(ListenConfig).Listen(context.Background(), network, address)
}

// Wrap takes over a TCP listener that was made elsewhere, as by socket activation, and
// offers the faster transports on it. A listener of another network is returned as it is.
//
// l may be a wrapper, and keeps all its effect. But only a connection that it returns as an
// unused *net.TCPConn is accelerated. Others, such as those of TLS or a limit, stay on TCP
// with [ReasonWrapped], so wrap first and add those afterwards.
//
// If a setting is wrong, Accept returns the error. In a program that `rdmanet go` has built, every
// listener is served already, and is returned as it is.
func Wrap(l net.Listener) net.Listener { return new(ListenConfig).Wrap(l) }

// Listen is [Listen] with the given options.
func (lc *ListenConfig) Listen(ctx context.Context, network, address string) (net.Listener, error) {
	if !accelerated(network) {
		return lc.Net.Listen(ctx, network, address)
	}
	s, err := lc.Config.resolve()
	if err != nil {
		return nil, &net.OpError{Op: "listen", Net: network, Err: err}
	}
	return listener.Listen(shell.Bare(ctx), &lc.Net, network, address, process.Engine, s)
}

// Wrap is [Wrap] with the given options. It has no use for lc.Net.
func (lc *ListenConfig) Wrap(l net.Listener) net.Listener {
	if _, ok := l.Addr().(*net.TCPAddr); !ok || listener.IsServed(l) || shell.Converted() {
		return l
	}
	s, err := lc.Config.resolve()
	if err != nil {
		return misconfigured{Listener: l, err: err}
	}
	if tcp, ok := l.(*net.TCPListener); ok {
		return listener.New(tcp, process.Engine, s)
	}
	if s.Transports == transport.SetOf(transport.TCP) || sock.Unsupported != nil {
		return l
	}
	return listener.Wrap(l, process.Engine, s)
}

type misconfigured struct {
	net.Listener
	err error
}

func (m misconfigured) Accept() (net.Conn, error) {
	return nil, &net.OpError{Op: "accept", Net: m.Addr().Network(), Addr: m.Addr(), Err: m.err}
}
