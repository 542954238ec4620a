package shell

import (
	"cmp"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/shell/api"
	"github.com/go-rdma/rdma/internal/sock"
)

// stream implements [api.Stream]. Its calls go to the connection, until a descriptor is
// handed on after an upgrade. From then on they go to the relay, which that descriptor shares.
type stream struct {
	conn *conn.Conn
	fd   int // the lifeline's

	relay            atomic.Pointer[relay]
	pinned, closed   atomic.Bool
	reading, writing direction
	raw              rawRead

	mu sync.Mutex // held while the relay is made, and for deadlines and linger
}

// direction lets calls that began before the relay end on the connection.
type direction struct {
	calls    sync.RWMutex // each call holds it shared, and then the relay's copy for good
	relayed  bool
	deadline time.Time
	set      func(endpoint, time.Time) error
}

// endpoint is a *conn.Conn, or a relay's *net.TCPConn.
type endpoint interface {
	net.Conn
	io.ReaderFrom
	io.WriterTo
	syscall.Conn
	CloseRead() error
	CloseWrite() error
}

func newStream(c *conn.Conn) *stream {
	s := &stream{conn: c, fd: descriptorOf(conn.Lifeline(c))}
	s.reading.set, s.writing.set = endpoint.SetReadDeadline, endpoint.SetWriteDeadline
	register(s.fd, s)
	return s
}

// enter returns where a call goes. leave must follow.
func (s *stream) enter(d *direction) endpoint {
	if s.relay.Load() == nil && d.calls.TryRLock() {
		return s.conn
	}
	return s.relay.Load().near
}

func (s *stream) leave(d *direction, e endpoint, err *error) {
	if _, direct := e.(*conn.Conn); !direct {
		return
	}
	d.calls.RUnlock()
	if op, ok := (*err).(*net.OpError); ok && op.Timeout() && s.closed.Load() { //nolint:errorlint // the connection's own
		op.Err = net.ErrClosed // Close has woken it by a deadline
	}
}

// endpoint is for calls that do not block.
func (s *stream) endpoint() endpoint {
	if r := s.relay.Load(); r != nil {
		return r.near
	}
	return s.conn
}

func (s *stream) Read(p []byte) (n int, err error) {
	e := s.enter(&s.reading)
	defer s.leave(&s.reading, e, &err)
	return e.Read(p)
}

func (s *stream) Write(p []byte) (n int, err error) {
	e := s.enter(&s.writing)
	defer s.leave(&s.writing, e, &err)
	return e.Write(p)
}

func (s *stream) WriteBuffers(v *[][]byte) (n int64, err error) {
	e := s.enter(&s.writing)
	defer s.leave(&s.writing, e, &err)
	if c, ok := e.(*conn.Conn); ok {
		return c.WriteBuffers((*net.Buffers)(v))
	}
	return (*net.Buffers)(v).WriteTo(e)
}

// ReadFrom shows the connection another stream's, which it can splice from.
func (s *stream) ReadFrom(r io.Reader) (n int64, err error) {
	e := s.enter(&s.writing)
	defer s.leave(&s.writing, e, &err)
	source := &r
	if limited, ok := r.(*io.LimitedReader); ok {
		if _, ok := limited.R.(*stream); ok { // package net has made it, so it may be changed
			source = &limited.R
		}
	}
	if other, ok := (*source).(*stream); ok {
		from := other.enter(&other.reading)
		defer other.leave(&other.reading, from, &err)
		*source = from
	}
	return e.ReadFrom(r)
}

func (s *stream) WriteTo(w io.Writer) (n int64, err error) {
	e := s.enter(&s.reading)
	defer s.leave(&s.reading, e, &err)
	if other, ok := w.(*stream); ok {
		to := other.enter(&other.writing)
		defer other.leave(&other.writing, to, &err)
		w = to
	}
	return e.WriteTo(w)
}

func (s *stream) Close() error {
	s.mu.Lock()
	s.closed.Store(true)
	r := s.relay.Load()
	if r != nil {
		_ = s.applyDeadline(&s.reading, sock.LongAgo)
		_ = s.applyDeadline(&s.writing, sock.LongAgo)
	}
	s.mu.Unlock()
	if r != nil {
		return r.closeNear()
	}
	unregister(s.fd, s)
	return s.conn.Close()
}

func (s *stream) CloseRead() error  { return s.endpoint().CloseRead() }
func (s *stream) CloseWrite() error { return s.endpoint().CloseWrite() }

func (s *stream) SetDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return cmp.Or(s.setDeadline(&s.reading, t), s.setDeadline(&s.writing, t))
}

func (s *stream) SetReadDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.setDeadline(&s.reading, t)
}

func (s *stream) SetWriteDeadline(t time.Time) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.setDeadline(&s.writing, t)
}

func (s *stream) setDeadline(d *direction, t time.Time) error {
	if r := s.relay.Load(); r != nil {
		if err := d.set(r.near, t); err != nil {
			return err
		}
	}
	return s.applyDeadline(d, t)
}

func (s *stream) applyDeadline(d *direction, t time.Time) error {
	if d.deadline = t; d.relayed {
		return nil
	}
	return d.set(s.conn, t)
}

// SetLinger sets a relay's too: its near end decides how Close ends the stream, and the
// connection how an exit does.
func (s *stream) SetLinger(seconds int) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if r := s.relay.Load(); r != nil {
		if err := r.near.SetLinger(seconds); err != nil {
			return err
		}
		r.linger = seconds
		if !r.pending.Load() {
			_ = s.conn.SetLinger(seconds) // the relay may have closed it
		}
		return nil
	}
	return s.conn.SetLinger(seconds)
}

// The other options concern the network, and so always the lifeline.

func (s *stream) SetKeepAlive(on bool) error               { return s.conn.SetKeepAlive(on) }
func (s *stream) SetKeepAlivePeriod(d time.Duration) error { return s.conn.SetKeepAlivePeriod(d) }
func (s *stream) SetNoDelay(on bool) error                 { return s.conn.SetNoDelay(on) }
func (s *stream) SetReadBuffer(bytes int) error            { return s.conn.SetReadBuffer(bytes) }
func (s *stream) SetWriteBuffer(bytes int) error           { return s.conn.SetWriteBuffer(bytes) }

func (s *stream) SetKeepAliveConfig(config api.KeepAliveConfig) error {
	return s.conn.SetKeepAliveConfig(config)
}
