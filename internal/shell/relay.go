package shell

import (
	"context"
	"io"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
)

// relay is a loopback connection that stands for a stream which has records, and so cannot be
// handed on as a descriptor. It is TCP, since programs set TCP's options on what they get.
type relay struct {
	near, far *net.TCPConn
	sent      chan struct{} // closed when the near end's output has been passed on to its end
	passed    atomic.Uint64 // pieces of that output so far
	pending   atomic.Bool   // a part of it waits; changed under the stream's mu
	linger    int           // the program's, while pending gives the connection zero
}

// relayBuffer keeps small what only this process can still deliver.
const relayBuffer = 128 << 10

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
		_, _ = r.near.SetWriteBuffer(relayBuffer), r.far.SetReadBuffer(relayBuffer)
		_ = r.near.SetLinger(conn.Linger(s.conn))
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
		s.takeOverReading()
		if _, err := io.Copy(r.far, s.conn); err == nil {
			_ = r.far.CloseWrite()
		} else {
			sock.Reset(r.far)
		}
	}()
	s.takeOverWriting()
	switch err := s.sendRelayed(r); {
	case err == nil:
		_ = s.conn.CloseWrite()
	case sock.InputOf(r.far).Reset || sock.HealthOf(r.far).Closed:
		_ = s.conn.SetLinger(0)
	}
	close(r.sent)
	r.awaitEnd(received)
	unregister(s.fd, s)
	relayed.Delete(sock.Ends(r.near))
	_ = s.conn.Close()
	_ = r.far.Close()
}

// awaitEnd waits until the input has been received, or the near end is closed. That shows only
// by the reset with which it answers data, or keepalive.
func (r *relay) awaitEnd(received <-chan struct{}) {
	for tick := time.Tick(time.Second); !sock.HealthOf(r.far).Closed; {
		select {
		case <-received:
			return
		case <-tick:
		}
	}
}

// sendRelayed copies the near end's output.
func (s *stream) sendRelayed(r *relay) error {
	for buffer := make([]byte, relayBuffer); ; {
		n, err := r.far.Read(buffer)
		if err == io.EOF {
			return nil
		} else if err != nil {
			return err
		}
		if !r.pending.Load() {
			s.beginPending(r)
		}
		if _, err := s.conn.Write(buffer[:n]); err != nil {
			return err
		}
		if r.passed.Add(1); !sock.InputOf(r.far).Data {
			s.endPending(r)
		}
	}
}

// beginPending makes an exit reset the connection while output waits in the relay, or the peer
// would take a part of the stream for the whole.
func (s *stream) beginPending(r *relay) {
	s.mu.Lock()
	defer s.mu.Unlock()
	r.pending.Store(true)
	r.linger = conn.Linger(s.conn)
	_ = s.conn.SetLinger(0)
}

func (s *stream) endPending(r *relay) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.conn.SetLinger(r.linger)
	r.pending.Store(false)
}

// takeOverReading waits for the reads on the connection, and keeps later ones from it.
func (s *stream) takeOverReading() {
	s.reading.calls.Lock() // for good
	s.markRelayed(&s.reading)
}

// takeOverWriting does that for writes, but waits only briefly, since a copy that waits for its
// source would never end. The connection keeps writes whole itself.
func (s *stream) takeOverWriting() {
	for began := time.Now(); !s.writing.calls.TryLock() && time.Since(began) < flushWait; {
		time.Sleep(time.Millisecond)
	}
	s.markRelayed(&s.writing)
}

// markRelayed frees the connection of the program's deadlines, which the near end has.
func (s *stream) markRelayed(d *direction) {
	s.mu.Lock()
	defer s.mu.Unlock()
	_ = s.applyDeadline(d, time.Time{})
	d.relayed = true
}

// Close waits for the relay to pass the last bytes on: for flushWait, which is in vain while a
// duplicate is open, and for stallWait after each piece while more are pending.
const flushWait, stallWait = 50 * time.Millisecond, 2 * time.Second

func (r *relay) closeNear() error {
	err := r.near.Close()
	if err == nil {
		bubble.Avoid(r.flush)
	}
	return err
}

func (r *relay) flush() {
	const maxPieces = 64 // far more than the relay holds: a duplicate may go on writing for ever
	first := r.passed.Load()
	for last, since := first, time.Now(); ; {
		select {
		case <-r.sent:
			return
		case <-time.After(flushWait):
		}
		if passed := r.passed.Load(); passed != last {
			last, since = passed, time.Now()
		}
		if !r.pending.Load() || time.Since(since) > stallWait || last > first+maxPieces {
			return
		}
	}
}
