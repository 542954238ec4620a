// Package listener is the accept side: a TCP listener with doors beside it.
//
// Programs use package rdmanet, which is built on this one.
package listener

import (
	"context"
	"errors"
	"net"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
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
//
// It is only a handle. The doors refer to the queue behind it, so the garbage collector can
// find a Listener that was dropped, and close it.
type Listener struct {
	q       *queue
	cleanup runtime.Cleanup
}

// queue is the kernel's queue, and the connections that were taken from it early.
type queue struct {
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
	// The program may go on using tcp, which the collector closes by itself.
	return prepare(tcp, e, s).start((*queue).shutDown)
}

// start serves the doors, and has dropped called if the listener is collected without Close.
func (q *queue) start(dropped func(*queue)) *Listener {
	q.doors.Start()
	l := &Listener{q: q}
	l.cleanup = runtime.AddCleanup(l, func(q *queue) { go dropped(q) }, q)
	return l
}

func prepare(tcp *net.TCPListener, e *peer.Engine, s *settings.Settings) *queue {
	q := &queue{tcp: tcp, engine: e, settings: s}
	q.returned.L = &q.mu
	socket, _ := tcp.SyscallConn() // fails for a nil listener only
	q.doors = e.Listen(socket, q, s)
	return q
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
		q := prepare(tcp, e, s)
		if !anyPort || try == maxPorts || !q.doors.Taken() {
			return q.start(func(q *queue) { _ = q.close() }), nil
		}
		_ = q.close()
	}
}

// Addr implements net.Listener.
func (l *Listener) Addr() net.Addr { return l.q.Addr() }

// Accept implements net.Listener. It never fails because of one client, or waits for one.
func (l *Listener) Accept() (net.Conn, error) {
	defer runtime.KeepAlive(l)
	return l.q.accept()
}

// SetDeadline is that of *net.TCPListener.
func (l *Listener) SetDeadline(t time.Time) error {
	defer runtime.KeepAlive(l)
	return l.q.setDeadline(t)
}

// SyscallConn is that of *net.TCPListener: only Control works.
func (l *Listener) SyscallConn() (syscall.RawConn, error) {
	socket, err := l.q.tcp.SyscallConn()
	if err != nil {
		return nil, err
	}
	return rawListener{socket, l}, nil
}

// rawListener keeps its Listener from being collected.
type rawListener struct {
	syscall.RawConn
	listener *Listener
}

func (r rawListener) Control(f func(fd uintptr)) error {
	defer runtime.KeepAlive(r.listener)
	return r.RawConn.Control(f)
}

// Close implements net.Listener. It frees the port and the doors, and resets the
// connections that have not been accepted.
func (l *Listener) Close() error {
	l.cleanup.Stop()
	return l.q.close()
}

func (q *queue) accept() (net.Conn, error) {
	q.mu.Lock()
	if len(q.early) > 0 {
		defer q.mu.Unlock()
		if !q.deadline.IsZero() && time.Until(q.deadline) <= 0 {
			return nil, &net.OpError{Op: "accept", Net: q.Addr().Network(), Addr: q.Addr(), Err: os.ErrDeadlineExceeded}
		}
		c := q.early[0]
		q.early[0], q.early = nil, q.early[1:]
		return c, nil
	}
	q.inKernel++
	q.mu.Unlock()
	var c accepted
	tcp, err := q.tcp.AcceptTCP()
	if err == nil {
		c = q.adopt(tcp)
	}
	q.mu.Lock()
	q.inKernel--
	q.returned.Broadcast()
	q.mu.Unlock()
	if errors.Is(err, net.ErrClosed) {
		q.shutDown() // the program may have closed the listener that it wrapped
	}
	if err != nil {
		return nil, err
	}
	return c, nil
}

func (q *queue) adopt(tcp *net.TCPConn) accepted {
	if why := peer.WhyBare(q.settings); why != nil {
		q.engine.Ledger.Bare(tcp, why)
		return tcp
	}
	return adopt(tcp, q.doors, q.settings)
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

// Addr implements [peer.Listener].
func (q *queue) Addr() net.Addr { return q.tcp.Addr() }

// Prompt implements [peer.Listener].
func (*queue) Prompt() bool { return true }

// TakeEarly implements [peer.Listener].
func (q *queue) TakeEarly(wanted func() bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for !q.closed && len(q.early) < maxEarly && wanted() {
		if q.inKernel > 0 {
			q.returned.Wait()
			continue
		}
		tcp, err := q.acceptQueued()
		if err != nil {
			return
		}
		q.early = append(q.early, q.adopt(tcp))
	}
}

// acceptQueued accepts a connection that is in the kernel's queue, or soon will be. The caller
// holds mu. A deadline that the program has set on the TCP listener itself cannot be read, and
// so cannot be put back. It is replaced only if another process takes the connection first.
func (q *queue) acceptQueued() (*net.TCPConn, error) {
	restore := func() { _ = q.tcp.SetDeadline(q.deadline) }
	if !q.deadline.IsZero() { // it may have passed
		defer restore()
		_ = q.tcp.SetDeadline(time.Now().Add(earlyWait))
		return q.tcp.AcceptTCP()
	}
	if !sock.AwaitQueued(q.tcp, earlyWait) {
		return nil, os.ErrDeadlineExceeded
	}
	interrupted := make(chan struct{})
	timer := time.AfterFunc(stolenAfter, func() {
		_ = q.tcp.SetDeadline(sock.LongAgo)
		close(interrupted)
	})
	tcp, err := q.tcp.AcceptTCP()
	if !timer.Stop() {
		<-interrupted
		restore()
	}
	return tcp, err
}

func (q *queue) setDeadline(t time.Time) error {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.deadline = t
	return q.tcp.SetDeadline(t)
}

func (q *queue) close() error {
	q.doors.Close() // first, so that whoever finds the port free finds the doors free too
	err := q.tcp.Close()
	q.shutDown()
	return err
}

func (q *queue) shutDown() {
	q.mu.Lock()
	early := q.early
	q.early, q.closed = nil, true
	q.mu.Unlock()
	q.doors.Close()
	for _, c := range early {
		_ = c.SetLinger(0)
		_ = c.Close()
	}
}
