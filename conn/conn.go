// Package conn is the stream: a net.Conn whose bytes go by its TCP connection, the
// lifeline, or by whatever link it has been leased. It does the blocking, the deadlines
// and the closing.
//
// Programs use package rdmanet, which is built on this one.
package conn

import (
	"io"
	"net"
	"runtime"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
)

// Conn has the methods of *net.TCPConn, except File, which would expose the lifeline to
// writes from outside.
//
// It is only a handle. Peers and timers refer to the stream behind it, so the garbage
// collector can find a Conn that was dropped, and close it.
type Conn struct {
	s       *stream
	cleanup runtime.Cleanup

	raw      rawWrites
	controls int // calls of Control in progress, under the lock of the stream's keepAlive
}

// New takes over a TCP connection. join makes the stream known to its engine.
func New(network string, lifeline *net.TCPConn, settings *settings.Settings, join func(peer.Stream) *peer.Member) *Conn {
	s := &stream{network: network, local: lifeline.LocalAddr(), remote: lifeline.RemoteAddr(), lifeline: lifeline, settings: settings}
	s.watcher = sock.Watcher{Socket: lifeline, Ready: s.lifelineReady}
	s.rd.init(settings.Spin, lifeline, (*net.TCPConn).SetReadDeadline)
	s.wr.init(settings.Spin, lifeline, (*net.TCPConn).SetWriteDeadline)
	s.leases = s.leaseRoom[:0]
	s.wr.idle.L = &s.wr.turn
	s.linger.Store(unknownLinger)
	bubble.Hold()
	s.member = join(s)
	c := &Conn{s: s}
	c.cleanup = runtime.AddCleanup(c, func(s *stream) { go s.close() }, s)
	return c
}

// Read implements net.Conn.
func (c *Conn) Read(p []byte) (int, error) {
	n, err := c.s.read(p)
	return n, c.wrap("read", err)
}

// Write implements net.Conn.
func (c *Conn) Write(p []byte) (int, error) {
	n, err := c.s.write(p)
	return n, c.wrap("write", err)
}

// WriteBuffers writes and consumes v as one Write.
func (c *Conn) WriteBuffers(v *net.Buffers) (int64, error) {
	var n int64
	var err error
	if bubble.Inside() {
		n, err = c.s.writeBuffersOutside(v)
	} else {
		n, err = c.s.writeBuffers(v)
	}
	return n, c.wrap("writev", err)
}

// ReadFrom implements io.ReaderFrom.
func (c *Conn) ReadFrom(r io.Reader) (int64, error) {
	if bubble.Inside() {
		return c.readFromInBubble(r)
	}
	n, err := c.s.readFrom(r)
	return n, c.wrap("readfrom", err)
}

// WriteTo implements io.WriterTo.
func (c *Conn) WriteTo(w io.Writer) (int64, error) {
	if bubble.Inside() {
		return c.writeToInBubble(w)
	}
	n, err := c.s.writeTo(w)
	return n, c.wrap("writeto", err)
}

// Close implements net.Conn. It never waits for the peer's program.
func (c *Conn) Close() error {
	var wasOpen bool
	bubble.Avoid(func() {
		c.finishRawWrite(closed)
		wasOpen = c.s.close()
	})
	if !wasOpen {
		return c.wrap("close", net.ErrClosed)
	}
	c.cleanup.Stop()
	return c.wrap("close", nil)
}

// CloseRead makes reads return io.EOF instead of waiting.
func (c *Conn) CloseRead() error { return c.wrap("close", errOutside(c.s.closeRead)) }

// CloseWrite ends the outgoing stream.
func (c *Conn) CloseWrite() error {
	return c.wrap("close", errOutside(func() error {
		c.finishRawWrite(shut)
		return c.s.closeWrite()
	}))
}

// LocalAddr returns the lifeline's local address.
func (c *Conn) LocalAddr() net.Addr { return c.s.local }

// RemoteAddr returns the lifeline's remote address.
func (c *Conn) RemoteAddr() net.Addr { return c.s.remote }

// MultipathTCP reports whether the lifeline uses Multipath TCP.
func (c *Conn) MultipathTCP() (bool, error) {
	defer runtime.KeepAlive(c)
	return c.s.lifeline.MultipathTCP()
}

// SetDeadline implements net.Conn.
func (c *Conn) SetDeadline(t time.Time) error {
	if err := c.SetReadDeadline(t); err != nil {
		return err
	}
	return c.SetWriteDeadline(t)
}

// SetReadDeadline implements net.Conn.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.wrap("set", setDeadline(&c.s.rd.half, t)) }

// SetWriteDeadline implements net.Conn.
func (c *Conn) SetWriteDeadline(t time.Time) error {
	return c.wrap("set", setDeadline(&c.s.wr.half, t))
}

// SetKeepAlive applies to the lifeline, whose keepalive finds a silent host. While the
// stream is busy on a link, its lifeline is probed at least every 15 s all the same.
func (c *Conn) SetKeepAlive(on bool) error {
	return c.option(c.s.setKeepAlive(func() error { return c.s.lifeline.SetKeepAlive(on) }))
}

// SetKeepAliveConfig applies to the lifeline, as [Conn.SetKeepAlive] does.
func (c *Conn) SetKeepAliveConfig(config net.KeepAliveConfig) error {
	return c.option(c.s.setKeepAlive(func() error { return c.s.lifeline.SetKeepAliveConfig(config) }))
}

// SetKeepAlivePeriod applies to the lifeline, as [Conn.SetKeepAlive] does.
func (c *Conn) SetKeepAlivePeriod(d time.Duration) error {
	return c.option(c.s.setKeepAlive(func() error { return c.s.lifeline.SetKeepAlivePeriod(d) }))
}

// SetNoDelay applies to the lifeline. The ring never delays a write by a timer.
func (c *Conn) SetNoDelay(on bool) error { return c.option(c.s.lifeline.SetNoDelay(on)) }

// SetReadBuffer applies to the lifeline, which takes what a link's ring has no room for.
func (c *Conn) SetReadBuffer(bytes int) error { return c.option(c.s.lifeline.SetReadBuffer(bytes)) }

// SetWriteBuffer applies to the lifeline.
func (c *Conn) SetWriteBuffer(bytes int) error { return c.option(c.s.lifeline.SetWriteBuffer(bytes)) }

// SetLinger with zero makes Close, or an exit, reset the connection.
func (c *Conn) SetLinger(seconds int) error {
	if c.s.rd.has(closed) { // the lifeline may outlast Close, and must not be reset then
		return c.wrap("set", net.ErrClosed)
	}
	c.s.linger.Store(int64(seconds))
	err := c.s.lifeline.SetLinger(seconds)
	c.s.wr.notify() // the writer may have its own use for the option
	bubble.Avoid(c.s.doWritersChores)
	return c.option(err)
}

// option returns the result of setting an option on the lifeline, which is let
// go of early if the peer has broken the protocol.
func (c *Conn) option(err error) error {
	switch {
	case c.s.rd.has(closed):
		return c.wrap("set", net.ErrClosed)
	case c.s.wr.has(broken):
		return nil
	}
	return err
}

// wrap gives an error the shape that package net gives it. As the last use of c
// in every method, it also keeps the connection from being collected mid-call.
func (c *Conn) wrap(op string, err error) error {
	runtime.KeepAlive(c)
	if err == nil || err == io.EOF {
		return err
	}
	return c.s.opError(op, err)
}
