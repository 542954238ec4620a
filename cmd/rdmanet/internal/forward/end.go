package forward

import (
	"errors"
	"io"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/ringio"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/rdmanet"
)

// end is one of a relay's two connections. Its linger time is zero until its
// outgoing stream is complete and it is closed, so that even the death of the
// process shows as a reset. A Unix socket has no such thing.
type end struct {
	conn     stream
	socket   *net.TCPConn // under conn, only to be asked about its state; nil for a Unix socket
	complete bool         // closeWrite has succeeded

	writing sync.Mutex
	taken   error // the reset that a write was told of
}

// stream is what connections on "tcp" and "unix" have in common.
type stream interface {
	net.Conn
	CloseWrite() error
}

func newEnd(c net.Conn) *end {
	e := &end{conn: c.(stream)}
	if ours, ok := c.(ringio.Conn); ok {
		e.socket = ours.Poller().State().Lifeline
	} else {
		e.socket, _ = c.(*net.TCPConn)
	}
	e.setLinger(0)
	return e
}

func (e *end) setLinger(seconds int) {
	if c, ok := e.conn.(rdmanet.Conn); ok {
		_ = c.SetLinger(seconds)
	}
}

// health is zero for a Unix socket, whose writes have arrived when they return.
func (e *end) health() (h sock.Health) {
	if e.socket != nil {
		h = sock.HealthOf(e.socket)
	}
	return h
}

// read is Read, except that a reset never looks like an end. The kernel tells
// only one call of a reset: if that was a write, reads see io.EOF.
func (e *end) read(p []byte) (int, error) {
	n, err := e.conn.Read(p)
	if err == io.EOF {
		if e.health().Closed {
			e.writing.Lock() // no write blocks on a closed socket
		} else if !e.writing.TryLock() {
			return n, err
		}
		defer e.writing.Unlock()
		if e.taken != nil {
			err = e.taken
		}
	}
	return n, err
}

func (e *end) write(p []byte) error {
	e.writing.Lock()
	defer e.writing.Unlock()
	_, err := e.conn.Write(p)
	// A reset that follows a clean end gives EPIPE.
	if err != nil && !errors.Is(err, syscall.EPIPE) {
		e.taken = err
	}
	return err
}

func (e *end) closeWrite() error {
	err := e.conn.CloseWrite()
	e.complete = err == nil
	return err
}

// flush waits for what was written to the socket to arrive, since a reset would destroy
// it. What went by a link has arrived when Write returns.
func (e *end) flush(limit time.Time) {
	for pause := time.Millisecond; e.health().Unacked > 0 && time.Now().Before(limit); pause *= 2 {
		time.Sleep(min(pause, time.Until(limit)))
	}
}

// close delivers a complete stream, and resets any other.
func (e *end) close() {
	if e.complete {
		e.setLinger(-1)
	}
	_ = e.conn.Close()
}

// reset may be called during any other method.
func (e *end) reset() { _ = e.conn.Close() }
