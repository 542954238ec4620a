package grpcdial

import (
	"net"
	"os"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// Listen is [rdmanet.Listen] for a gRPC server. See [NewListener] for what it adds.
func Listen(network, address string) (net.Listener, error) {
	l, err := rdmanet.Listen(network, address)
	if err != nil {
		return nil, err
	}
	return NewListener(l), nil
}

// NewListener adapts a listener from [rdmanet.ListenConfig] or [rdmanet.Wrap] to a gRPC
// server. Its connections get what gRPC gives only to a [*net.TCPConn]:
//
//   - They hold no read buffer while they are idle, where that is so on TCP: in recent
//     versions of gRPC, without TLS.
//   - They have a TCP_USER_TIMEOUT of 20 s, gRPC's default. A server whose keepalive has another
//     Timeout gives that to its listener with [UserTimeout].
//
// Any connection that is not rdmanet's own is passed on as it is.
func NewListener(l net.Listener) net.Listener { return &listener{l} }

// listener embeds the other, by which [rdmanet.Wrap] sees that it is served already.
type listener struct{ net.Listener }

func (l *listener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	return accepted(c), err
}

// SetDeadline is that of the adapted listener, if it has one.
func (l *listener) SetDeadline(t time.Time) error {
	if inner, ok := l.Listener.(interface{ SetDeadline(time.Time) error }); ok {
		return inner.SetDeadline(t)
	}
	return &net.OpError{Op: "set", Net: l.Addr().Network(), Addr: l.Addr(), Err: os.ErrNoDeadline}
}
