// Package listener is the accept side: it opens doors beside a TCP listener, and
// hands out the connections from all paths through one queue.
//
// Programs use package rdmanet, which is built on this one.
package listener

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/handshake"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/settings"
)

// defaultLimit is the kernel's default for its own queue.
const defaultLimit = 4096

// Config is what a listener is made of.
type Config struct {
	Fabrics  []fabric.Fabric
	Settings *settings.Settings
	Ledger   *ledger.Ledger
}

// Listener is a net.Listener whose connections are on the best path that each
// client offers.
//
// One goroutine accepts from the kernel, but only while Accept waits or an
// announcement does, so a server that stops accepting pushes back as on TCP. One
// more keeps each door, and one runs each set-up.
type Listener struct {
	tcp    *net.TCPListener
	config Config
	lobby  handshake.Lobby
	doors  []*door

	ctx    context.Context // ends with the listener
	cancel context.CancelFunc

	mu        sync.Mutex
	ready     sync.Cond // Accept has something to look at
	wanted    sync.Cond // the kernel's queue is needed
	queue     []queued
	failure   error // of the kernel's accept, for one Accept
	accepting int   // calls that wait
	announced int
	setups    int
	maxSetups int // set-ups in progress
	maxQueued int // connections that wait for Accept
	deadline  time.Time
	timer     *time.Timer
}

// queued is a connection that waits for Accept.
type queued interface {
	net.Conn
	SetLinger(seconds int) error
}

// New takes over a TCP listener. The doors that can open are open when it returns.
func New(tcp *net.TCPListener, c Config) *Listener {
	l := &Listener{tcp: tcp, config: c, maxSetups: defaultLimit, maxQueued: defaultLimit}
	l.ready.L, l.wanted.L = &l.mu, &l.mu
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.openDoors()
	go l.pump()
	return l
}

// Addr implements net.Listener.
func (l *Listener) Addr() net.Addr { return l.tcp.Addr() }

// Accept implements net.Listener. It never fails because of one client.
func (l *Listener) Accept() (net.Conn, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for {
		switch {
		case l.closed():
			return nil, l.opError("accept", net.ErrClosed)
		case !l.deadline.IsZero() && time.Until(l.deadline) <= 0:
			return nil, l.opError("accept", os.ErrDeadlineExceeded)
		case len(l.queue) > 0:
			c := l.queue[0]
			l.queue[0], l.queue = nil, l.queue[1:]
			l.wakePump()
			return c, nil
		case l.failure != nil:
			err := l.failure
			l.failure = nil
			return nil, err
		}
		l.accepting++
		l.wakePump()
		l.ready.Wait()
		l.accepting--
	}
}

// SetDeadline is that of *net.TCPListener.
func (l *Listener) SetDeadline(t time.Time) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed() {
		return l.opError("set", net.ErrClosed)
	}
	l.setDeadline(t)
	return nil
}

func (l *Listener) setDeadline(t time.Time) {
	if l.timer != nil {
		l.timer.Stop()
	}
	l.deadline, l.timer = t, nil
	if left := time.Until(t); !t.IsZero() && left > 0 {
		l.timer = time.AfterFunc(left, func() {
			l.mu.Lock()
			defer l.mu.Unlock()
			l.setDeadline(l.deadline) // the wall clock may have been set back
		})
	}
	l.ready.Broadcast()
}

// Close implements net.Listener. It frees the port and the doors, and resets the
// connections that have not been accepted.
func (l *Listener) Close() error {
	l.shutDown()
	return l.tcp.Close()
}

func (l *Listener) shutDown() {
	l.mu.Lock()
	l.cancel()
	queue := l.queue
	l.queue = nil
	l.setDeadline(time.Time{})
	l.wanted.Signal()
	l.mu.Unlock()
	for _, d := range l.doors {
		d.close()
	}
	for _, c := range queue {
		reset(c)
	}
}

func reset(c queued) {
	_ = c.SetLinger(0)
	_ = c.Close()
}

func (l *Listener) closed() bool { return l.ctx.Err() != nil }

func (l *Listener) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: l.Addr().Network(), Addr: l.Addr(), Err: err}
}

// enqueue hands a connection to Accept.
func (l *Listener) enqueue(c queued) {
	l.mu.Lock()
	closed := l.closed()
	if !closed {
		l.queue = append(l.queue, c)
		l.ready.Signal()
	}
	l.mu.Unlock()
	if closed {
		reset(c)
	}
}

// needsKernel reports whether to accept from the kernel. The caller holds mu.
func (l *Listener) needsKernel() bool {
	return l.accepting > len(l.queue) && l.failure == nil || l.announced > 0 && len(l.queue) < l.maxQueued
}

func (l *Listener) wakePump() {
	if l.needsKernel() {
		l.wanted.Signal()
	}
}

// pump accepts from the kernel, and sorts plain clients from announced ones.
func (l *Listener) pump() {
	for l.awaitNeed() {
		tcp, err := l.tcp.AcceptTCP()
		switch {
		case errors.Is(err, net.ErrClosed):
			l.shutDown() // the program may have closed the listener that it wrapped
		case err != nil:
			l.fail(err)
		default:
			if claimed, why := l.lobby.Claim(tcp); !claimed {
				l.enqueuePlain(tcp, why)
			}
		}
	}
}

func (l *Listener) awaitNeed() bool {
	l.mu.Lock()
	defer l.mu.Unlock()
	for !l.closed() && !l.needsKernel() {
		l.wanted.Wait()
	}
	return !l.closed()
}

// fail passes an error of the listener itself, such as running out of
// descriptors, to an Accept that waits.
func (l *Listener) fail(err error) {
	l.mu.Lock()
	if l.accepting > 0 {
		l.failure = err
		l.ready.Broadcast()
	}
	l.mu.Unlock()
	time.Sleep(time.Millisecond) // an announcement would have the pump try again at once
}
