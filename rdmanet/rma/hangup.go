package rma

import (
	"context"
	"net"
	"runtime"
	"time"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/tap"
)

// maxLinger is how long a socket stays open after Close for a peer that does not
// read. After that the kernel goes on alone.
const maxLinger = time.Minute

// hangUp ends the connection so that what has been written arrives, and so that
// the peer has left the regions that are shared with it.
//
// A closed socket answers input with a reset, which destroys its unsent output. So
// this side says goodbye, and the agent skips input until the peer has closed too.
// The goodbye is a frame because not every connection can be half closed, and
// because a caller that polls the rings sees only frames.
func (e *Endpoint) hangUp(shared bool) {
	inner := underTLS(e.conn)
	if rings := tap.Of(inner); rings != nil && rings.OnRings() && !shared {
		disconnect(e.conn) // rings deliver by themselves
		return
	}
	said := make(chan struct{})
	go func() {
		defer close(said)
		var head [headerSize]byte
		(&header{kind: frameGoodbye}).encode(&head)
		e.output.writer.Wait()
		_, _ = e.conn.Write(head[:])
	}()
	socket, _ := inner.(*net.TCPConn)
	if runtime.GOOS != "linux" {
		socket = nil // it cannot tell what is unacknowledged
	}
	if e.awaitPeer(socket, said) || socket == nil {
		disconnect(e.conn)
	} else {
		_ = socket.SetDeadline(sock.LongAgo) // frees the agent and the writer
		go linger(e.conn, socket)
	}
	<-said
}

// awaitPeer reports whether the peer has closed, or its kernel has all that was
// written to the socket, which may be nil. It waits while the kernel takes more.
func (e *Endpoint) awaitPeer(socket *net.TCPConn, said <-chan struct{}) bool {
	patience := time.NewTimer(closePatience)
	defer patience.Stop()
	var look <-chan time.Time
	if socket != nil {
		ticker := time.NewTicker(time.Millisecond)
		defer ticker.Stop()
		look = ticker.C
	}
	for last := -1; ; {
		select {
		case <-e.silent:
			return true
		case <-patience.C:
			return false
		case <-said:
			said = nil
		case <-look:
			unacked := sock.HealthOf(socket).Unacked
			if unacked == 0 && said == nil {
				return true
			}
			if unacked != last {
				last = unacked
				patience.Reset(closePatience)
			}
		}
	}
}

// linger closes c once the output of the socket under it is safe.
func linger(c net.Conn, socket *net.TCPConn) {
	_ = socket.CloseWrite()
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
