package conn

import (
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/ringbuf"
)

// stream is the state of a connection.
//
// It starts on the rings, and leaves them once, in one of two ways:
//
//	onRings ─ link fails, peer's notice, drain, Close unconfirmed ─► moving
//	   └───── Close confirmed, peer gone, reset ──────────────────► over
//
// The watcher goroutine reads the lifeline until the peer's one notice or its
// end, settles what the reader will get, and after Close frees everything. A
// mover goroutine exists only from the start of a move.
type stream struct {
	network  string
	lifeline *net.TCPConn
	link     fabric.Link
	traits   fabric.Traits
	size     ringbuf.Size
	settings *settings.Settings
	entry    *ledger.Entry

	rd reader
	wr writer

	phase        atomic.Uint32
	resetOnClose atomic.Bool
	cause        atomic.Pointer[error] // why the stream was cut short
	move         atomic.Pointer[move]

	// sending is held while a write to the lifeline may take its error.
	sending sync.Mutex

	watched chan struct{} // the watcher has left the lifeline
	closing chan struct{} // Close has done its part
}

// The phases of a stream.
const (
	onRings = iota
	moving
	over
)

func newStream(c Config) *stream {
	out, in := c.Link.Rings()
	s := &stream{
		network: c.Network, lifeline: c.Lifeline, link: c.Link, traits: c.Link.Traits(),
		size: ringbuf.Size(len(out)), settings: c.Settings,
		watched: make(chan struct{}), closing: make(chan struct{}),
	}
	s.rd.init(s, fabric.Reading, c.Lifeline.SetReadDeadline)
	s.rd.memory, s.rd.ring = in, ringbuf.NewReader(s.size)
	s.wr.init(s, fabric.Writing, c.Lifeline.SetWriteDeadline)
	s.wr.memory, s.wr.ring = out, ringbuf.NewWriter(s.size)
	s.wr.idle.L = &s.wr.mu

	s.entry = c.Ledger.Open(s, c.Lifeline, ledger.Status{
		Transport: s.traits.Transport, Device: s.traits.Device, RingSize: settings.Size(s.size),
	})
	s.link.Watch(s.linkFailed)
	go func() {
		s.watch()
		close(s.watched)
		<-s.closing
		s.release()
		if c.Released != nil {
			c.Released(s.phase.Load() == moving)
		}
	}()
	s.entry.Started()
	return s
}

// Traffic implements ledger.Stream.
func (s *stream) Traffic() ledger.Traffic {
	return ledger.Traffic{Read: s.rd.count.Load(), Written: s.wr.count.Load()}
}

func (s *stream) linkFailed(err error, stalled time.Duration) {
	if errors.Is(err, ringbuf.ErrProtocol) {
		s.cause.CompareAndSwap(nil, &err)
		go s.reset(err)
		return
	}
	s.startMove(pathFailed(err), stalled)
}

// reset gives up on the connection. The watcher wakes and tells the reader.
func (s *stream) reset(cause error) {
	s.cause.CompareAndSwap(nil, &cause)
	s.phase.CompareAndSwap(onRings, over)
	s.wr.raise(broken)
	sock.Reset(s.lifeline)
}

// resetError is the lasting error of a stream that may have been cut short.
func (s *stream) resetError() error {
	err := os.NewSyscallError("read", syscall.ECONNRESET)
	if cause := s.cause.Load(); cause != nil && !errors.Is(*cause, syscall.ECONNRESET) {
		// The cause is text only: it must not pass for io.EOF or a timeout.
		return fmt.Errorf("%w (%s)", err, reason.Of(*cause).Cause.Error())
	}
	return err
}

var errBrokenPipe = os.NewSyscallError("write", syscall.EPIPE)

func (s *stream) opError(op string, err error) error {
	return &net.OpError{
		Op: op, Net: s.network, Source: s.lifeline.LocalAddr(), Addr: s.lifeline.RemoteAddr(), Err: err,
	}
}
