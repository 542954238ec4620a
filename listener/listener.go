// Package listener is the accept side: a TCP listener with doors beside it.
//
// Programs use package rdmanet, which is built on this one.
package listener

import (
	"context"
	"errors"
	"net"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
)

const (
	// maxEarly bounds the connections that are taken early. It is the kernel's default
	// for its own queue.
	maxEarly = 4096
	// earlyWait is how long the kernel is given to have a connection that a call has
	// named. It is there already unless the handshake's last packet is late.
	earlyWait = 25 * time.Millisecond
	// stolenAfter is when an accept of a queued connection has lost it to another process, and
	// is not only waiting for a core.
	stolenAfter = 100 * time.Millisecond
	// maxPorts is how many ports of the kernel's choice Listen tries.
	maxPorts = 16
)

// Listener is a net.Listener whose connections are on the best path that each client offers.
//
// Its socket may be shared with other processes, so it takes a connection from the kernel
// only for an Accept that waits, or early for a dial that cannot go on without that.
// Accept returns them in the kernel's order. It has no goroutine but its doors'.
type Listener struct {
	tcp      *net.TCPListener
	engine   *peer.Engine
	settings *settings.Settings
	doors    *peer.Doors

	// mu is held while connections are taken early, which happens only while no Accept
	// is in the kernel.
	mu       sync.Mutex
	returned sync.Cond // an Accept has left the kernel
	inKernel int
	early    []accepted
	deadline time.Time
	closed   bool
}

type accepted interface {
	net.Conn
	SetLinger(seconds int) error
}

// New takes over a TCP listener. The doors that can open are open when it returns.
func New(tcp *net.TCPListener, e *peer.Engine, s *settings.Settings) *Listener {
	l := prepare(tcp, e, s)
	l.doors.Start()
	return l
}

func prepare(tcp *net.TCPListener, e *peer.Engine, s *settings.Settings) *Listener {
	l := &Listener{tcp: tcp, engine: e, settings: s}
	l.returned.L = &l.mu
	socket, _ := tcp.SyscallConn() // fails for a nil listener only
	l.doors = e.Listen(socket, taker{l}, s)
	return l
}

// Listen listens on "tcp", "tcp4" or "tcp6". RDMA has ports of its own, so where the
// kernel chooses the port, it passes over one at which a door cannot open.
func Listen(ctx context.Context, base *net.ListenConfig, network, address string, e *peer.Engine, s *settings.Settings) (net.Listener, error) {
	_, port, _ := net.SplitHostPort(address)
	anyPort := strings.Trim(port, "0") == ""
	for try := 1; ; try++ {
		plain, err := base.Listen(ctx, network, address)
		tcp, ok := plain.(*net.TCPListener)
		if !ok {
			return plain, err
		}
		l := prepare(tcp, e, s)
		if !anyPort || try == maxPorts || !l.doors.Taken() {
			l.doors.Start()
			return l, nil
		}
		_ = l.Close()
	}
}

// Addr implements net.Listener.
func (l *Listener) Addr() net.Addr { return l.tcp.Addr() }

// Accept implements net.Listener. It never fails because of one client, or waits for one.
func (l *Listener) Accept() (net.Conn, error) {
	l.mu.Lock()
	if len(l.early) > 0 {
		defer l.mu.Unlock()
		if !l.deadline.IsZero() && time.Until(l.deadline) <= 0 {
			return nil, &net.OpError{Op: "accept", Net: l.Addr().Network(), Addr: l.Addr(), Err: os.ErrDeadlineExceeded}
		}
		c := l.early[0]
		l.early[0], l.early = nil, l.early[1:]
		return c, nil
	}
	l.inKernel++
	l.mu.Unlock()
	var c accepted
	tcp, err := l.tcp.AcceptTCP()
	if err == nil {
		c = l.adopt(tcp)
	}
	l.mu.Lock()
	l.inKernel--
	l.returned.Broadcast()
	l.mu.Unlock()
	if errors.Is(err, net.ErrClosed) {
		l.shutDown() // the program may have closed the listener that it wrapped
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (l *Listener) adopt(tcp *net.TCPConn) accepted {
	if why := peer.WhyBare(l.settings); why != nil {
		l.engine.Ledger.Bare(tcp, why)
		return tcp
	}
	return adopt(tcp, l.doors, l.settings)
}

func adopt(tcp *net.TCPConn, doors *peer.Doors, s *settings.Settings) *conn.Conn {
	var m *peer.Member
	c := conn.New("tcp", tcp, s, func(stream peer.Stream) *peer.Member {
		m = doors.Accepted(stream, tcp)
		return m
	})
	m.Start()
	return c
}

// taker implements [peer.Listener].
type taker struct{ *Listener }

func (taker) Prompt() bool { return true }

func (t taker) TakeEarly(wanted func() bool) {
	l := t.Listener
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.closed && len(l.early) < maxEarly && wanted() {
		if l.inKernel > 0 {
			l.returned.Wait()
			continue
		}
		tcp, err := l.acceptQueued()
		if err != nil {
			return
		}
		l.early = append(l.early, l.adopt(tcp))
	}
}

// acceptQueued accepts a connection that is in the kernel's queue, or soon will be. The caller
// holds mu. A deadline that the program has set on the TCP listener itself cannot be read, and
// so cannot be put back. It is replaced only if another process takes the connection first.
func (l *Listener) acceptQueued() (*net.TCPConn, error) {
	restore := func() { _ = l.tcp.SetDeadline(l.deadline) }
	if !l.deadline.IsZero() { // it may have passed
		defer restore()
		_ = l.tcp.SetDeadline(time.Now().Add(earlyWait))
		return l.tcp.AcceptTCP()
	}
	if !sock.AwaitQueued(l.tcp, earlyWait) {
		return nil, os.ErrDeadlineExceeded
	}
	interrupted := make(chan struct{})
	timer := time.AfterFunc(stolenAfter, func() {
		_ = l.tcp.SetDeadline(sock.LongAgo)
		close(interrupted)
	})
	tcp, err := l.tcp.AcceptTCP()
	if !timer.Stop() {
		<-interrupted
		restore()
	}
	return tcp, err
}

// SetDeadline is that of *net.TCPListener.
func (l *Listener) SetDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.deadline = t
	return l.tcp.SetDeadline(t)
}

// Close implements net.Listener. It frees the port and the doors, and resets the
// connections that have not been accepted.
func (l *Listener) Close() error {
	l.doors.Close() // first, so that whoever finds the port free finds the doors free too
	err := l.tcp.Close()
	l.shutDown()
	return err
}

func (l *Listener) shutDown() {
	l.mu.Lock()
	early := l.early
	l.early, l.closed = nil, true
	l.mu.Unlock()
	l.doors.Close()
	for _, c := range early {
		_ = c.SetLinger(0)
		_ = c.Close()
	}
}
