// Package shell is the engine of a program that `rdmanet go` has built. There *net.TCPConn
// and *net.TCPListener are shells, which delegate to this package's types.
package shell

import (
	"context"
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"time"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/shell/api"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/listener"
)

// Engine implements [api.Engine].
type Engine struct{}

// converted is the method that `rdmanet go` adds to package net.
type converted interface{ UseRdmanet(engine any) }

// Converted reports whether `rdmanet go` has built the program.
func Converted() bool {
	_, ok := net.Listener((*net.TCPListener)(nil)).(converted)
	return ok
}

// TakeOver makes this copy of the library the engine of such a program. The tool's copy then
// stays unused, so that all connections share one ledger, one budget and one set of peers.
func TakeOver() {
	if l, ok := net.Listener((*net.TCPListener)(nil)).(converted); ok {
		firstSentinel = api.FirstProgramSentinel
		l.UseRdmanet(Engine{})
	}
}

type bareKey struct{}

// Bare returns a context with which package net makes bare sockets in any program.
func Bare(ctx context.Context) context.Context {
	if !Converted() {
		return ctx
	}
	return context.WithValue(ctx, bareKey{}, true)
}

// current is read at the first dial or listen, by when a program has loaded its environment.
// The program has not asked for the library, so a wrong setting must not fail it.
var current = sync.OnceValue(func() *settings.Settings {
	defaults := settings.Default()
	defaults.Upgrade = settings.InBackground
	s, err := defaults.WithEnv(os.Getenv)
	if err != nil {
		fmt.Fprintf(os.Stderr, "rdmanet: connections stay on TCP: %v\n", err)
		s = &defaults
		s.Unusable = &reason.Error{Code: reason.Setting, Cause: err}
	}
	bubble.Avoid(func() { process.Configure(s) })
	return s
})

// Wants implements [api.Engine].
func (Engine) Wants(ctx context.Context) bool {
	return ctx.Value(bareKey{}) == nil && current().Transports != transport.SetOf(transport.TCP)
}

// Dial implements [api.Engine].
func (Engine) Dial(ctx context.Context, d api.Dial) (api.Socket, api.Stream, error) {
	base := fallback.Base{Local: d.Local, Prepared: d.Prepared}
	base.Connect = func(ctx context.Context, _ string, hook api.Hook) (*net.TCPConn, error) {
		socket, err := d.Connect(ctx, hook)
		tcp, _ := socket.(*net.TCPConn)
		return tcp, err
	}
	return parts(process.Dialer.DialWith(ctx, base, current(), d.Network, ""))
}

// parts takes the result of a dial or an accept. Package net wraps the error itself.
func parts(c net.Conn, err error) (api.Socket, api.Stream, error) {
	switch c := c.(type) {
	case *conn.Conn:
		return conn.Lifeline(c), newStream(c), nil
	case *net.TCPConn:
		return c, nil, nil
	}
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // the outermost only
		err = op.Err
	}
	return nil, nil, err
}

// Listen implements [api.Engine].
func (Engine) Listen(socket api.Socket) api.Listener {
	tcp, _ := socket.(*net.TCPListener)
	s := shellListener{l: listener.New(tcp, process.Engine, current()), socket: tcp, fd: descriptorOf(tcp)}
	listeners.Store(s.fd, tcp)
	h := &listenerHandle{shellListener: s}
	h.cleanup = runtime.AddCleanup(h, func(s shellListener) { go s.Close() }, s)
	return h
}

// listenerHandle lets the garbage collector close a listener that is dropped, as it does package
// net's. The doors refer only to what is behind it.
type listenerHandle struct {
	shellListener
	cleanup runtime.Cleanup
}

func (h *listenerHandle) Accept() (api.Socket, api.Stream, error) {
	defer runtime.KeepAlive(h)
	return parts(h.l.Accept())
}

func (h *listenerHandle) Close() error {
	h.cleanup.Stop()
	return h.shellListener.Close()
}

type shellListener struct {
	l      *listener.Listener
	socket *net.TCPListener
	fd     int
}

func (s shellListener) SetDeadline(t time.Time) error { return s.l.SetDeadline(t) }

func (s shellListener) Close() error {
	listeners.CompareAndDelete(s.fd, s.socket)
	defer process.Engine.HandedOn.Delete(s.socket.Addr())
	return s.l.Close()
}
