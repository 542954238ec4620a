package conn

import (
	"errors"
	"fmt"
	"net"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// stream is the state of a connection. [path.Stream] has its states, and says where
// each byte goes. The stream does the I/O, and has no goroutine.
//
// Each direction has a turn, which a call holds from start to end, and a copy except while
// it waits for its other end. What has to be done between calls, such as leaving a link that
// has failed, is left to whoever has the turn or gets it next: see [stream.Changed].
//
// The order of locks is a turn, the engine's, mu.
type stream struct {
	network       string
	local, remote net.Addr // of the lifeline
	lifeline      *net.TCPConn
	settings      *settings.Settings
	member        *peer.Member
	watcher       sock.Watcher

	keepAlive keepAlive

	rd reader
	wr writer

	linger atomic.Int64          // see programsLinger
	cause  atomic.Pointer[error] // an error that a write has taken from the socket

	// sending is held while a write to the lifeline may take its error.
	sending sync.Mutex

	mu        sync.Mutex
	path      path.Stream
	leases    []*lease          // the oldest first
	leaseRoom [maxLeases]*lease // under leases
	// A stream that is pinned leaves its input in the socket, so the two exclude each other.
	pinned, readsAhead bool
}

// use is what one direction has done with a lease.
type use uint8

const (
	unused use = iota // no run is in progress, and one may come
	inUse             // its run is in progress, and only its turn can end that
	finished
)

// lease is released when both directions have finished with it.
type lease struct {
	*peer.Lease
	reading, writing use
	read, written    ringbuf.Pos // by its runs that have ended
	overflows        uint32      // of the writer
	window           int         // of that ring, on shared memory
}

// maxLeases bounds the rings that a stream holds for a program that does not read.
const maxLeases = 3

// Apply implements [peer.Stream].
func (s *stream) Apply(f func(*path.Stream)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	f(&s.path)
}

// Attach implements [peer.Stream].
func (s *stream) Attach(l *peer.Lease) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.leases) == maxLeases {
		return false
	}
	s.leases = append(s.leases, &lease{Lease: l, read: l.InStart, written: l.OutStart, window: link.FirstWindow})
	linkedStreams.add(s)
	return true
}

// Traffic implements [peer.Stream].
func (s *stream) Traffic() (all ledger.Ways) {
	all.Overflow = ledger.Traffic{Read: s.rd.overflowCount.Load(), Written: s.wr.overflowCount.Load()}
	for kind := range all.By {
		all.By[kind] = ledger.Traffic{Read: s.rd.counts[kind].Load(), Written: s.wr.counts[kind].Load()}
	}
	return all
}

// Changed implements [peer.Stream]. It makes the chores of each direction due and then
// tries for its turn, and a call gives its turn up and then looks whether they are. So one
// of the two does them.
func (s *stream) Changed() {
	s.releaseLeases()
	s.rd.notify()
	s.wr.notify()
	s.doReadersChores()
	s.doWritersChores()
	if s.member.Needs()&peer.LoneMarker != 0 {
		s.watcher.Arm()
	}
}

// lifelineReady is called by the watcher.
func (s *stream) lifelineReady() {
	s.rd.raise(inputReady)
	s.Changed()
}

// releaseLeases gives back those for which neither direction has any use left.
func (s *stream) releaseLeases() {
	var done []*lease
	s.mu.Lock()
	s.leases = slices.DeleteFunc(s.leases, func(l *lease) bool {
		state, left := l.State(), s.wr.has(gone)
		if l.writing == unused && (left || state&peer.Over != 0) {
			l.writing = finished
		}
		if l.reading == unused && (left || l.isEmpty(state)) {
			l.reading = finished
		}
		if l.reading != finished || l.writing != finished {
			return false
		}
		done = append(done, l)
		return true
	})
	s.mu.Unlock()
	for _, l := range done {
		l.Release(l.written)
	}
}

// isEmpty reports whether the lease's ring has nothing more to read, and never will.
func (l *lease) isEmpty(state peer.LeaseState) bool {
	if state&peer.PeerEnded != 0 {
		return state&peer.Over != 0 && l.Final() == l.read
	}
	return state&peer.Stopped != 0 && l.arrived() <= l.read && !l.Broken()
}

// find returns a lease that has not been released. The caller holds mu.
func (s *stream) find(id wire.LeaseID) *lease {
	if i := slices.IndexFunc(s.leases, func(l *lease) bool { return l.ID == id }); i >= 0 {
		return s.leases[i]
	}
	return nil
}

// writable returns the lease that the next run can go to. The caller holds mu.
func (s *stream) writable() *lease {
	if n := len(s.leases); n > 0 {
		if l := s.leases[n-1]; l.isWritable() {
			return l
		}
	}
	return nil
}

// reset gives up on a connection whose peer has broken the protocol.
func (s *stream) reset(cause error) {
	s.mu.Lock()
	s.path.Reader.Break(cause)
	leases := slices.Clone(s.leases)
	s.mu.Unlock()
	s.wr.raise(broken)
	sock.Reset(s.lifeline)
	for _, l := range leases {
		l.Fail(cause, false)
	}
	s.Changed()
}

// resetError is the lasting error of a stream that may have been cut short.
func resetError(cause error) error {
	err := os.NewSyscallError("read", syscall.ECONNRESET)
	if !errors.Is(cause, syscall.ECONNRESET) {
		// The cause is text only: it must not pass for io.EOF or a timeout.
		return fmt.Errorf("%w (%s)", err, reason.Of(cause).Cause.Error())
	}
	return err
}

var errBrokenPipe = os.NewSyscallError("write", syscall.EPIPE)

func (s *stream) opError(op string, err error) error {
	return &net.OpError{Op: op, Net: s.network, Source: s.local, Addr: s.remote, Err: err}
}

// unwrapOp strips the *net.OpError from an error of the lifeline.
func unwrapOp(err error) error {
	if op, ok := err.(*net.OpError); ok { //nolint:errorlint // only the outermost is the lifeline's
		return op.Err
	}
	return err
}
