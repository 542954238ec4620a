// Package api is what the package net of `rdmanet go` asks of an engine.
//
// The engine is either the copy of this library that the tool puts below package net, or
// the program's own. So every type here is an alias that both copies spell alike, and none
// comes from package net.
package api

import (
	"context"
	"io"
	"net/netip"
	"syscall"
	"time"
)

// Socket is a bare *net.TCPConn or *net.TCPListener of the engine's own package net.
type Socket = syscall.Conn

// Engine makes the streams and the listeners that TCP types delegate to.
type Engine = interface {
	// Wants reports whether a dial or a listen with this context is the engine's business.
	Wants(ctx context.Context) bool
	// Dial returns no stream for a connection that stays bare.
	Dial(ctx context.Context, d Dial) (Socket, Stream, error)
	Listen(l Socket) Listener
	// Behind returns the addresses of the stream whose relay has these.
	Behind(near, far netip.AddrPort) (local, remote netip.AddrPort, ok bool)

	Descriptors
}

// Dial is a dial to one address.
type Dial = struct {
	Network string
	Local   netip.AddrPort
	// Prepared says that the program has a Control function.
	Prepared bool
	// Connect calls hook, if there is one, after the program's function.
	Connect func(ctx context.Context, hook Hook) (Socket, error)
}

// Hook is a net.Dialer's ControlContext.
type Hook = func(ctx context.Context, network, address string, c syscall.RawConn) error

// Listener has the methods of a *net.TCPListener that an engine needs to see.
type Listener = interface {
	Accept() (Socket, Stream, error)
	SetDeadline(t time.Time) error
	Close() error
}

// Stream has those of a *net.TCPConn.
type Stream = interface {
	io.ReadWriteCloser
	io.ReaderFrom
	io.WriterTo
	syscall.Conn

	WriteBuffers(v *[][]byte) (int64, error)
	CloseRead() error
	CloseWrite() error
	SetDeadline(t time.Time) error
	SetReadDeadline(t time.Time) error
	SetWriteDeadline(t time.Time) error
	SetKeepAlive(on bool) error
	SetKeepAliveConfig(config KeepAliveConfig) error
	SetKeepAlivePeriod(d time.Duration) error
	SetLinger(seconds int) error
	SetNoDelay(on bool) error
	SetReadBuffer(bytes int) error
	SetWriteBuffer(bytes int) error
}

// KeepAliveConfig converts to and from that of package net.
type KeepAliveConfig = struct {
	Enable   bool
	Idle     time.Duration
	Interval time.Duration
	Count    int
}

// FirstSentinel is above any descriptor that Linux gives out. A raw read's function gets a
// number from here on, which package syscall routes to the stream.
// The upper half of them belongs to the program's own engine.
const (
	FirstSentinel        = 1 << 30
	SentinelsOfAnEngine  = 1 << 29
	FirstProgramSentinel = FirstSentinel + SentinelsOfAnEngine
)

// Descriptors is what package syscall asks. Errors are zero for success.
type Descriptors = interface {
	// Receive is recv(2) on a sentinel. Outside its raw read that gives EBADF.
	Receive(sentinel int, p []byte, peek bool) (int, syscall.Errno)
	// StandIn returns a socket that is in the stream's state until done is called.
	// Outside the raw read it is the lifeline, if the stream can stay on that.
	StandIn(sentinel int) (fd int, done func(), err syscall.Errno)
	// Socket returns a sentinel's lifeline, or -1.
	Socket(sentinel int) int
	// Duplicate returns the descriptor to duplicate in place of any fd.
	Duplicate(fd int) (int, syscall.Errno)
	// Share says whether any fd may be given to another process, or to an epoll instance,
	// which is otherwise -1.
	Share(fd, epoll int) syscall.Errno
}
