package listener

import (
	"errors"
	"fmt"
	"net"
	"os"
	"reflect"
	"runtime"
	"slices"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
)

// Wrapper has doors beside a program's own listener around a TCP one.
//
// Every connection comes through that listener's Accept, so it has all its effect. Only one
// that comes out as a *net.TCPConn with no byte read or written can be taken over: the two
// ends count a stream's bytes from its first. Any other is passed on as it is.
type Wrapper struct {
	inner    net.Listener
	settings *settings.Settings
	doors    *peer.Doors
	ledger   *ledger.Ledger
	socket   syscall.RawConn // nil if it cannot be found
	waiting  *atomic.Int32   // calls of Accept
	cleanup  runtime.Cleanup
}

// Wrap takes over a listener with a TCP address.
func Wrap(inner net.Listener, e *peer.Engine, s *settings.Settings) *Wrapper {
	w := &Wrapper{inner: inner, settings: s, ledger: e.Ledger, socket: socketOf(inner), waiting: new(atomic.Int32)}
	w.doors = e.Listen(w.socket, wrapped{w.waiting, inner.Addr()}, s)
	w.doors.Start()
	w.cleanup = runtime.AddCleanup(w, func(d *peer.Doors) { go d.Close() }, w.doors)
	return w
}

// layers returns a listener, and those with the same address that it embeds, in turn.
func layers(l net.Listener) []net.Listener {
	const maxDepth = 16
	all := []net.Listener{l}
	for inner := embeddedIn(l); inner != nil && len(all) < maxDepth; inner = embeddedIn(inner) {
		if sock.AddrPort(inner.Addr()) != sock.AddrPort(l.Addr()) {
			break
		}
		all = append(all, inner)
	}
	return all
}

// IsServed reports whether a listener is one of this package's, or embeds one.
func IsServed(l net.Listener) bool {
	return slices.ContainsFunc(layers(l), func(layer net.Listener) bool {
		switch layer.(type) {
		case *Listener, *Wrapper:
			return true
		}
		return false
	})
}

// socketOf finds the socket of a listener, or of one that it embeds, whose namespace and
// options decide where doors open. Embedding a net.Listener hides the method that gives it.
func socketOf(l net.Listener) syscall.RawConn {
	for _, layer := range layers(l) {
		if c, ok := layer.(syscall.Conn); ok {
			if raw, err := c.SyscallConn(); err == nil {
				return raw
			}
		}
	}
	return nil
}

func embeddedIn(l net.Listener) (inner net.Listener) {
	v := reflect.Indirect(reflect.ValueOf(l))
	if v.Kind() != reflect.Struct {
		return nil
	}
	if field, ok := v.Type().FieldByName("Listener"); ok && field.Anonymous {
		if v, err := v.FieldByIndexErr(field.Index); err == nil && v.CanInterface() && !v.IsZero() {
			inner, _ = v.Interface().(net.Listener)
		}
	}
	return inner
}

// adopt takes a connection over, unless it shows an option that a hidden socket has passed on.
func (w *Wrapper) adopt(tcp *net.TCPConn) net.Conn {
	if why := peer.WhyBare(w.settings); why != nil {
		w.ledger.Bare(tcp, why)
		return tcp
	}
	if w.socket == nil {
		raw, _ := tcp.SyscallConn() // fails for a nil socket only
		if err := sock.CheckDevice(raw); err != nil {
			w.ledger.Bare(tcp, reason.Of(err))
			return tcp
		}
	}
	return adopt(tcp, w.doors, w.settings)
}

// Addr implements net.Listener.
func (w *Wrapper) Addr() net.Addr { return w.inner.Addr() }

var errEnded = reason.New(reason.Wrapped, "the connection had been used or reset when the listener returned it")

// Accept implements net.Listener. It calls no method of a connection that it passes on,
// since even the addresses of some wait for the client.
func (w *Wrapper) Accept() (net.Conn, error) {
	defer runtime.KeepAlive(w)
	w.waiting.Add(1)
	c, err := w.inner.Accept()
	w.waiting.Add(-1)
	_, ours := c.(*conn.Conn)
	switch tcp, ok := c.(*net.TCPConn); {
	case errors.Is(err, net.ErrClosed):
		w.doors.Close()
	case err != nil, ours:
	case !ok:
		w.doors.Hide(reason.New(reason.Wrapped, fmt.Sprintf("the listener's connections are of the type %T", c)))
	case sock.IsUntouched(tcp):
		return w.adopt(tcp), nil
	case sock.InputOf(tcp).FIN: // it may have been reset, which shows nothing of the wrapper
		w.ledger.Bare(tcp, errEnded)
	default:
		w.doors.Hide(reason.New(reason.Wrapped, fmt.Sprintf("a %T reads or writes its connections before it returns them", w.inner)))
	}
	return c, err
}

// SetDeadline is that of the wrapped listener, if it has one.
func (w *Wrapper) SetDeadline(t time.Time) error {
	if l, ok := w.inner.(interface{ SetDeadline(time.Time) error }); ok {
		return l.SetDeadline(t)
	}
	return &net.OpError{Op: "set", Net: w.Addr().Network(), Addr: w.Addr(), Err: os.ErrNoDeadline}
}

// Close implements net.Listener.
func (w *Wrapper) Close() error {
	w.cleanup.Stop()
	w.doors.Close()
	return w.inner.Close()
}

// wrapped implements [peer.Listener]. Nothing is taken early, which would get round a limit.
// It does not refer to the Wrapper, so that one which is dropped can be collected.
type wrapped struct {
	waiting *atomic.Int32
	addr    net.Addr
}

func (w wrapped) Addr() net.Addr      { return w.addr }
func (w wrapped) Prompt() bool        { return w.waiting.Load() > 0 }
func (wrapped) TakeEarly(func() bool) {}
