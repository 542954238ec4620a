package net

import (
	"internal/rdmanet/shell/api"
	"io"
	"syscall"
	"time"
)

// `rdmanet go` has added this file, with the methods by which a TCPConn delegates. File needs
// none: it duplicates the descriptor, which package syscall notices.

type (
	rdmanetStream   = api.Stream
	rdmanetListener = api.Listener
)

func (c *TCPConn) isBare() bool { return c == nil || c.stream == nil }

// bareConn is nil for a nil connection.
func (c *TCPConn) bareConn() *conn {
	if c == nil {
		return nil
	}
	return &c.conn
}

func (c *TCPConn) Read(b []byte) (int, error) {
	if c.isBare() {
		return c.bareConn().Read(b)
	}
	n, err := c.stream.Read(b)
	return n, outerError(err)
}

func (c *TCPConn) Write(b []byte) (int, error) {
	if c.isBare() {
		return c.bareConn().Write(b)
	}
	n, err := c.stream.Write(b)
	return n, outerError(err)
}

func (c *TCPConn) writeBuffers(v *Buffers) (int64, error) {
	if c.isBare() {
		return c.bareConn().writeBuffers(v)
	}
	n, err := c.stream.WriteBuffers((*[][]byte)(v))
	return n, outerError(err)
}

func (c *TCPConn) Close() error {
	if c.isBare() {
		return c.bareConn().Close()
	}
	return outerError(c.stream.Close())
}

func (c *TCPConn) CloseRead() error {
	if c.isBare() {
		return c.plainCloseRead()
	}
	return outerError(c.stream.CloseRead())
}

func (c *TCPConn) CloseWrite() error {
	if c.isBare() {
		return c.plainCloseWrite()
	}
	return outerError(c.stream.CloseWrite())
}

func (c *TCPConn) SetDeadline(t time.Time) error {
	if c.isBare() {
		return c.bareConn().SetDeadline(t)
	}
	return outerError(c.stream.SetDeadline(t))
}

func (c *TCPConn) SetReadDeadline(t time.Time) error {
	if c.isBare() {
		return c.bareConn().SetReadDeadline(t)
	}
	return outerError(c.stream.SetReadDeadline(t))
}

func (c *TCPConn) SetWriteDeadline(t time.Time) error {
	if c.isBare() {
		return c.bareConn().SetWriteDeadline(t)
	}
	return outerError(c.stream.SetWriteDeadline(t))
}

func (c *TCPConn) SetReadBuffer(bytes int) error {
	if c.isBare() {
		return c.bareConn().SetReadBuffer(bytes)
	}
	return outerError(c.stream.SetReadBuffer(bytes))
}

func (c *TCPConn) SetWriteBuffer(bytes int) error {
	if c.isBare() {
		return c.bareConn().SetWriteBuffer(bytes)
	}
	return outerError(c.stream.SetWriteBuffer(bytes))
}

func (c *TCPConn) SetLinger(sec int) error {
	if c.isBare() {
		return c.plainSetLinger(sec)
	}
	return outerError(c.stream.SetLinger(sec))
}

func (c *TCPConn) SetKeepAlive(keepalive bool) error {
	if c.isBare() {
		return c.plainSetKeepAlive(keepalive)
	}
	return outerError(c.stream.SetKeepAlive(keepalive))
}

func (c *TCPConn) SetKeepAlivePeriod(d time.Duration) error {
	if c.isBare() {
		return c.plainSetKeepAlivePeriod(d)
	}
	return outerError(c.stream.SetKeepAlivePeriod(d))
}

func (c *TCPConn) SetKeepAliveConfig(config KeepAliveConfig) error {
	if c.isBare() {
		return c.plainSetKeepAliveConfig(config)
	}
	return outerError(c.stream.SetKeepAliveConfig(config))
}

func (c *TCPConn) SetNoDelay(noDelay bool) error {
	if c.isBare() {
		return c.plainSetNoDelay(noDelay)
	}
	return outerError(c.stream.SetNoDelay(noDelay))
}

func (c *TCPConn) ReadFrom(r io.Reader) (int64, error) {
	source := r
	limited, _ := r.(*io.LimitedReader)
	if limited != nil {
		source = limited.R
	}
	if c.isBare() {
		if !tcpConnOf(source).isBare() {
			r = struct{ io.Reader }{r} // splice would get round the stream
		}
		return c.plainReadFrom(r)
	}
	if v, ok := r.(*Buffers); ok {
		return c.writeBuffers(v)
	}
	if known := c.engine.ownForm(source); known != nil && limited == nil {
		r = known
	} else if known != nil {
		own := &io.LimitedReader{R: known, N: limited.N}
		defer func() { limited.N = own.N }()
		r = own
	}
	n, err := c.stream.ReadFrom(r)
	return n, outerError(err)
}

func (c *TCPConn) WriteTo(w io.Writer) (int64, error) {
	if c.isBare() {
		return c.plainWriteTo(w)
	}
	if known := c.engine.ownForm(w); known != nil {
		w = known
	}
	n, err := c.stream.WriteTo(w)
	return n, outerError(err)
}

// tcpConnOf sees through the types behind which io.Copy hides one.
func tcpConnOf(v any) *TCPConn {
	switch v := v.(type) {
	case *TCPConn:
		return v
	case tcpConnWithoutWriteTo:
		return v.TCPConn
	case tcpConnWithoutReadFrom:
		return v.TCPConn
	}
	return nil
}

// ownForm returns the other end of a copy as one that the engine can splice, or nil.
func (e *engine) ownForm(v any) io.ReadWriter {
	c := tcpConnOf(v)
	switch unix, _ := v.(*UnixConn); {
	case !c.isBare() && c.engine == e:
		return c.stream
	case !c.isBare():
		return struct{ io.ReadWriter }{c}
	case !e.builtIn:
	case c != nil && c.ok():
		return innerConn(c)
	case unix != nil && unix.ok() && unix.fd.net == "unix":
		return shared(unix.fd, unix).UnixConn(unixName(unix.fd.laddr), unixName(unix.fd.raddr))
	}
	return nil
}

func unixName(a Addr) string {
	if a, ok := a.(*UnixAddr); ok && a != nil {
		return a.Name
	}
	return ""
}

func (c *TCPConn) SyscallConn() (syscall.RawConn, error) {
	if c.isBare() {
		return c.plainSyscallConn()
	}
	raw, err := c.stream.SyscallConn()
	return shellRawConn{raw}, err
}

// shellRawConn has no PollFD, by which package os would get round the stream.
type shellRawConn struct{ raw syscall.RawConn }

func (c shellRawConn) Control(f func(uintptr)) error    { return outerError(c.raw.Control(f)) }
func (c shellRawConn) Read(f func(uintptr) bool) error  { return outerError(c.raw.Read(f)) }
func (c shellRawConn) Write(f func(uintptr) bool) error { return outerError(c.raw.Write(f)) }
