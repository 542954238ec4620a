package net

import (
	"context"
	inner "internal/rdmanet/net"
	"internal/rdmanet/shell"
	"internal/rdmanet/shell/api"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"
)

// `rdmanet go` has added this file. A TCPConn with a stream, or a TCPListener with a listener,
// is a shell that delegates to an engine. Without, it is bare, and as Go has made it.

// engine is the copy of rdmanet below this package, or the program's own.
type engine struct {
	api.Engine
	// builtIn says that its types are those of the inner copy of this package.
	builtIn bool
	routed  atomic.Bool // package syscall knows of it
}

var (
	builtInEngine = engine{Engine: shell.Engine{}, builtIn: true}
	programEngine atomic.Pointer[engine]
)

// UseRdmanet is called by a program's own copy of rdmanet, which takes over. If that is of a
// version that cannot, it accelerates only what it makes itself.
func (*TCPListener) UseRdmanet(e any) {
	own, _ := e.(api.Engine)
	programEngine.Store(&engine{Engine: own})
}

// engineFor returns nil for a socket that stays bare.
func engineFor(ctx context.Context) *engine {
	e := programEngine.Load()
	if e == nil {
		e = &builtInEngine
	}
	if e.Engine == nil || !e.Wants(ctx) {
		return nil
	}
	if !e.routed.Load() {
		route(e)
	}
	return e
}

var routing sync.Mutex

// route tells package syscall of an engine that is about to have its first socket.
func route(e *engine) {
	routing.Lock()
	defer routing.Unlock()
	own := programEngine.Load()
	if !e.builtIn && builtInEngine.routed.Load() || e.builtIn && own != nil && own.routed.Load() {
		syscall.RouteToRdmanet(bothEngines{builtInEngine.Engine, own.Engine})
	} else {
		syscall.RouteToRdmanet(e.Engine)
	}
	e.routed.Store(true)
}

// bothEngines is for a program that has made a socket before its own rdmanet was initialized.
// That socket stays with the built-in engine.
type bothEngines struct{ early, late api.Descriptors }

func (b bothEngines) of(sentinel int) api.Descriptors {
	if sentinel < api.FirstProgramSentinel {
		return b.early
	}
	return b.late
}

func (b bothEngines) Receive(sentinel int, p []byte, peek bool) (int, syscall.Errno) {
	return b.of(sentinel).Receive(sentinel, p, peek)
}

func (b bothEngines) StandIn(sentinel int) (int, func(), syscall.Errno) {
	return b.of(sentinel).StandIn(sentinel)
}

func (b bothEngines) Socket(sentinel int) int { return b.of(sentinel).Socket(sentinel) }

func (b bothEngines) Duplicate(fd int) (int, syscall.Errno) {
	if other, err := b.early.Duplicate(fd); other != fd || err != 0 {
		return other, err
	}
	return b.late.Duplicate(fd)
}

func (b bothEngines) Share(fd, epoll int) syscall.Errno {
	if err := b.early.Share(fd, epoll); err != 0 {
		return err
	}
	return b.late.Share(fd, epoll)
}

func shared(fd *netFD, owner syscall.Conn) inner.Shared {
	return inner.Shared{FD: &fd.pfd, Family: fd.family, Net: fd.net, Owner: owner}
}

func addrPortOf(a Addr) netip.AddrPort {
	tcp, _ := a.(*TCPAddr)
	return tcp.AddrPort()
}

func innerConn(c *TCPConn) *inner.TCPConn {
	return shared(c.fd, c).TCPConn(addrPortOf(c.fd.laddr), addrPortOf(c.fd.raddr))
}

// shellOf takes what an engine has dialed or accepted.
func (e *engine) shellOf(socket api.Socket, stream api.Stream, err error) (*TCPConn, error) {
	if err != nil {
		return nil, outerError(err)
	}
	if c, ok := socket.(*inner.TCPConn); ok {
		socket = inner.OwnerOf(c)
	}
	bare := socket.(*TCPConn)
	if stream == nil {
		return bare, nil
	}
	return &TCPConn{conn: bare.conn, stream: stream, engine: e}, nil
}

// outerError gives an error of the built-in engine this package's types.
func outerError(err error) error {
	op, ok := err.(*inner.OpError)
	if !ok {
		return err
	}
	return &OpError{Op: op.Op, Net: op.Net, Source: outerAddr(op.Source), Addr: outerAddr(op.Addr), Err: outerError(op.Err)}
}

func outerAddr(a inner.Addr) Addr {
	switch a := a.(type) {
	case *inner.TCPAddr:
		return &TCPAddr{IP: IP(a.IP), Port: a.Port, Zone: a.Zone}
	case *inner.UnixAddr:
		return (*UnixAddr)(a)
	}
	return nil
}

func (sd *sysDialer) doDialTCPProto(ctx context.Context, laddr, raddr *TCPAddr, proto int) (*TCPConn, error) {
	e := engineFor(ctx)
	if e == nil {
		return sd.plainDoDialTCPProto(ctx, laddr, raddr, proto)
	}
	d := api.Dial{Network: sd.network, Local: laddr.AddrPort(), Prepared: sd.Control != nil || sd.ControlContext != nil}
	d.Connect = func(ctx context.Context, hook api.Hook) (api.Socket, error) {
		c, err := sd.withHook(hook).plainDoDialTCPProto(ctx, laddr, raddr, proto)
		switch {
		case err != nil:
			return nil, err
		case e.builtIn:
			return innerConn(c), nil
		}
		return c, nil
	}
	return e.shellOf(e.Dial(ctx, d))
}

func (sd *sysDialer) withHook(hook api.Hook) *sysDialer {
	if hook == nil {
		return sd
	}
	hooked := *sd
	hooked.ControlContext = func(ctx context.Context, network, address string, c syscall.RawConn) (err error) {
		if sd.ControlContext != nil {
			err = sd.ControlContext(ctx, network, address, c)
		} else if sd.Control != nil {
			err = sd.Control(network, address, c)
		}
		if err != nil {
			return err
		}
		return hook(ctx, network, address, c)
	}
	return &hooked
}

func (sl *sysListener) listenTCPProto(ctx context.Context, laddr *TCPAddr, proto int) (*TCPListener, error) {
	ln, err := sl.plainListenTCPProto(ctx, laddr, proto)
	if err != nil {
		return nil, err
	}
	return serve(ctx, ln), nil
}

func fileListener(f *os.File) (Listener, error) {
	l, err := plainFileListener(f)
	if ln, ok := l.(*TCPListener); ok {
		return serve(context.Background(), ln), nil
	}
	return l, err
}

// fileConn is bare, since others may hold the descriptor. A relay's gets its stream's addresses.
func fileConn(f *os.File) (Conn, error) {
	c, err := plainFileConn(f)
	if tcp, ok := c.(*TCPConn); ok {
		if e := engineFor(context.Background()); e != nil {
			if local, remote, ok := e.Behind(addrPortOf(tcp.fd.laddr), addrPortOf(tcp.fd.raddr)); ok {
				tcp.fd.laddr, tcp.fd.raddr = TCPAddrFromAddrPort(local), TCPAddrFromAddrPort(remote)
			}
		}
	}
	return c, err
}

// serve returns the shell of a bare listener.
func serve(ctx context.Context, bare *TCPListener) *TCPListener {
	e := engineFor(ctx)
	if e == nil {
		return bare
	}
	var socket api.Socket = bare
	if e.builtIn {
		socket = shared(bare.fd, bare).TCPListener(addrPortOf(bare.fd.laddr), func() (*inner.TCPConn, error) {
			c, err := bare.plainAccept()
			if err != nil {
				return nil, err
			}
			return innerConn(c), nil
		})
	}
	return &TCPListener{fd: bare.fd, lc: bare.lc, listener: e.Listen(socket), engine: e}
}

func (ln *TCPListener) accept() (*TCPConn, error) {
	if ln.listener == nil {
		return ln.plainAccept()
	}
	return ln.engine.shellOf(ln.listener.Accept())
}

func (ln *TCPListener) close() error {
	if ln.listener == nil {
		return ln.plainClose()
	}
	return causeOf(ln.listener.Close())
}

// SetDeadline sets the deadline for Accept. A zero time means none.
func (l *TCPListener) SetDeadline(t time.Time) error {
	if l == nil || l.listener == nil {
		return l.plainSetDeadline(t)
	}
	return outerError(l.listener.SetDeadline(t))
}

// causeOf is for a caller that wraps the error itself.
func causeOf(err error) error {
	if op, ok := outerError(err).(*OpError); ok {
		return op.Err
	}
	return err
}
