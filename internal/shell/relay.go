package shell

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
)

// relay is a loopback connection that stands for a stream which has records, and so cannot be
// handed on as a descriptor. It is TCP, since programs set TCP's options on what they get.
type relay struct {
	near, far *net.TCPConn
	sent      chan struct{} // closed when the near end's output has been passed on to its end
}

// relayed has the ends of each relay's stream, by those of its near end.
var relayed sync.Map

// Behind implements [api.Engine].
func (Engine) Behind(near, far netip.AddrPort) (local, remote netip.AddrPort, ok bool) {
	value, _ := relayed.Load(wire.Ends{Local: near, Remote: far})
	ends, ok := value.(wire.Ends)
	return ends.Local, ends.Remote, ok
}

// startRelay is for a caller that holds mu.
func (s *stream) startRelay() (err error) {
	r := new(relay)
	bubble.Avoid(func() {
		if r.near, r.far, err = loopbackPair(); err != nil {
			return
		}
		r.sent = make(chan struct{})
		_ = r.near.SetReadDeadline(s.reading.deadline)
		_ = r.near.SetWriteDeadline(s.writing.deadline)
		relayed.Store(sock.Ends(r.near), wire.Ends{Local: sock.AddrPort(s.conn.LocalAddr()), Remote: sock.AddrPort(s.conn.RemoteAddr())})
		s.relay.Store(r)
		go s.runRelay(r)
	})
	return err
}

func loopbackPair() (near, far *net.TCPConn, err error) {
	ctx, cancel := context.WithTimeout(Bare(context.Background()), 5*time.Second)
	defer cancel()
	l, err := new(net.ListenConfig).Listen(ctx, "tcp4", "127.0.0.1:0")
	if err != nil {
		return nil, nil, err
	}
	defer l.Close()
	context.AfterFunc(ctx, func() { _ = l.Close() })
	dialed, err := new(net.Dialer).DialContext(ctx, "tcp4", l.Addr().String())
	if err != nil {
		return nil, nil, err
	}
	near, _ = dialed.(*net.TCPConn)
	for {
		accepted, err := l.Accept()
		if err != nil {
			_ = near.Close()
			return nil, nil, err
		}
		if far, _ = accepted.(*net.TCPConn); sock.Ends(far) == sock.Ends(near).Reversed() {
			return near, far, nil
		}
		_ = far.Close() // a stranger's
	}
}

// runRelay copies both ways, and closes the connection once every copy of the near end is closed
// or both directions have ended.
func (s *stream) runRelay(r *relay) {
	received := make(chan struct{})
	go func() {
		defer close(received)
		s.takeOver(&s.reading)
		if _, err := io.Copy(r.far, s.conn); err == nil {
			_ = r.far.CloseWrite()
		} else {
			sock.Reset(r.far)
		}
	}()
	s.takeOver(&s.writing)
	_, err := io.Copy(s.conn, r.far)
	switch {
	case err == nil:
		_ = s.conn.CloseWrite()
	case sock.InputOf(r.far).Reset:
		_ = s.conn.SetLinger(0)
	}
	close(r.sent)
	// A closed near end shows only by the reset with which it answers data, or keepalive.
	for tick := time.Tick(time.Second); !sock.HealthOf(r.far).Closed && !isClosed(received); {
		select {
		case <-received:
		case <-tick:
		}
	}
	unregister(s.fd, s)
	relayed.Delete(sock.Ends(r.near))
	_ = s.conn.Close()
	_ = r.far.Close()
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// takeOver waits for the direction's calls on the connection, and keeps later ones from it.
func (s *stream) takeOver(d *direction) {
	d.calls.Lock() // for good
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.applyDeadline(d, time.Time{})
	d.relayed = true
}

// flushWait is how long Close waits for the relay to pass the last bytes on. It is in vain
// while a duplicate is open.
const flushWait = 50 * time.Millisecond

func (r *relay) closeNear() error {
	err := r.near.Close()
	if err == nil {
		bubble.Avoid(func() {
			select {
			case <-r.sent:
			case <-time.After(flushWait):
			}
		})
	}
	return err
}
