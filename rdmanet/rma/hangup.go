package rma

import (
	"context"
	"io"
	"net"
	"runtime"
	"slices"
	"time"

	"github.com/go-rdma/rdma/internal/ringio"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/rdmanet"
)

// maxLinger is how long a socket stays open after Close for a peer that does not
// read. After that the kernel goes on alone.
const maxLinger = time.Minute

// hangUp ends the connection so that what has been written arrives.
//
// A closed socket answers input with a reset, which destroys its unsent output. So
// this side says goodbye, and the agent skips input until the peer has closed too.
// The goodbye is a frame because not every connection can be half closed, and
// because a caller that polls the rings sees only frames.
func (e *Endpoint) hangUp() {
	inner := underTLS(e.conn)
	socket, _ := inner.(*net.TCPConn)
	if c, ok := inner.(ringio.Conn); ok {
		state := c.Poller().State()
		if socket = state.Lifeline; state.Writing && sock.HealthOf(socket).Unacked == 0 {
			disconnect(e.conn) // a ring delivers by itself
			return
		}
	}
	said := make(chan struct{})
	var unsaid []byte
	go func() {
		defer close(said)
		e.output.writer.Wait()
		var head [headerSize]byte
		(&header{kind: frameGoodbye}).encode(&head)
		unsaid = slices.Concat(e.output.unwritten, head[:])
		n, _ := e.conn.Write(unsaid)
		unsaid = unsaid[n:]
	}()
	if runtime.GOOS != "linux" {
		socket = nil // it cannot tell what is unacknowledged
	}
	switch {
	case e.awaitPeer(socket, said) || !e.interrupt(said):
		disconnect(e.conn)
		<-said
	case socket != nil:
		go linger(e.conn, inner, socket)
	default:
		go lingerBlindly(e.conn, unsaid)
	}
}

// awaitPeer reports whether the peer has closed, or its kernel has all that was
// written to the socket, which may be nil. It waits while the kernel takes more, and
// longer for the network than for a peer that does not read.
func (e *Endpoint) awaitPeer(socket *net.TCPConn, said <-chan struct{}) bool {
	look := time.NewTicker(time.Millisecond)
	defer look.Stop()
	for last, since := -1, time.Now(); ; {
		select {
		case <-e.silent:
			return true
		case <-said:
			said = nil
		case <-look.C:
		}
		patience := silentPatience
		if socket != nil {
			health := sock.HealthOf(socket)
			unacked := health.Unacked
			if unacked == 0 && said == nil {
				return true
			}
			if unacked != last {
				last, since = unacked, time.Now()
			}
			if health.InFlight {
				patience = busyPatience
			}
		}
		if time.Since(since) >= patience {
			return false
		}
	}
}

// interrupt frees the agent and the writers by a deadline, and reports whether the
// connection has obeyed it.
func (e *Endpoint) interrupt(said <-chan struct{}) bool {
	if e.conn.SetDeadline(sock.LongAgo) != nil {
		return false
	}
	limit := time.After(busyPatience)
	for _, freed := range [...]<-chan struct{}{said, e.silent} {
		select {
		case <-freed:
		case <-limit:
			return false
		}
	}
	return true
}

// lingerBlindly is linger for a connection that cannot tell what has arrived. It
// writes the rest of the stream, and closes c when the peer has.
func lingerBlindly(c net.Conn, rest []byte) {
	_ = c.SetDeadline(time.Now().Add(maxLinger))
	go func() { _, _ = c.Write(rest) }()
	_, _ = io.Copy(io.Discard, c)
	disconnect(c)
}

// linger closes c once the output of the socket under it is safe.
func linger(c, inner net.Conn, socket *net.TCPConn) {
	if inner, ok := inner.(rdmanet.Conn); ok {
		_ = inner.CloseWrite()
	}
	deadline := time.Now().Add(maxLinger)
	for pause := time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		sock.Discard(socket)
		if sock.HealthOf(socket).Unacked == 0 || time.Now().After(deadline) {
			break
		}
		time.Sleep(pause)
	}
	disconnect(c)
}

// disconnect closes c from the inside, since TLS would wait to write an alert.
func disconnect(c net.Conn) {
	if outer, ok := c.(tlsConn); ok {
		disconnect(outer.NetConn())
	}
	_ = c.Close()
}

// tlsConn matches *tls.Conn, without linking its package.
type tlsConn interface {
	HandshakeContext(context.Context) error
	NetConn() net.Conn
}

func underTLS(c net.Conn) net.Conn {
	if outer, ok := c.(tlsConn); ok {
		return underTLS(outer.NetConn())
	}
	return c
}
