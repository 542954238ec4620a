package shm

import (
	"cmp"
	"context"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/spin"
	"github.com/go-rdma/rdma/internal/wire"
)

type role uint8

const (
	client role = iota
	server
)

// socket is a Unix stream socket in Go's poller.
type socket interface {
	io.WriteCloser
	syscall.Conn
	SetReadDeadline(time.Time) error
}

// session implements [link.Channel]. Doorbells, chunks and files travel on its socket
// too, and are dealt with as they are read.
type session struct {
	socket   socket
	raw      syscall.RawConn
	role     role
	inFolder bool
	peer     unix.Ucred
	budget   *budget.Budget
	arena    arena
	close    sync.Once

	sending  sync.Mutex
	out      backlog
	flushing bool
	flushNow func(fd uintptr)      // made once, since a doorbell must not allocate
	sendErr  atomic.Pointer[error] // for which this side has shut the socket down

	reading  sync.Mutex
	in       [32 * wire.MessageSize]byte
	have     int
	peeked   peeked
	inbox    []wire.Message
	err      error
	files    map[wire.LinkID]*files
	readSome func(fd uintptr) bool
}

func adopt(fd int, identity []byte, rings *budget.Budget) (*link.Session, error) {
	if err := takeDescriptor(forSession); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return newSession(os.NewFile(uintptr(fd), "door"), client, identity, rings), nil
}

// newSession takes the identity of a door in a folder, or nil.
func newSession(c socket, r role, identity []byte, rings *budget.Budget) *link.Session {
	s := &session{socket: c, budget: rings, role: r, inFolder: identity != nil, peer: unix.Ucred{Uid: ^uint32(0)}, files: map[wire.LinkID]*files{}}
	s.arena.session = s
	s.flushNow = func(fd uintptr) { s.flushing = !s.flush(fd) }
	s.raw, _ = c.SyscallConn() // fails for a nil socket only
	_ = s.raw.Control(func(fd uintptr) {
		if peer, err := unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED); err == nil {
			s.peer = *peer
		}
		s.err = s.peeked.init(int(fd))
	})
	s.readSome = func(fd uintptr) bool {
		s.reading.Lock()
		defer s.reading.Unlock()
		return s.drain(fd) || len(s.inbox) > 0 || s.err != nil
	}
	// At an abstract door a relay does not get past VerifyPeer, so all have one identity.
	return &link.Session{Channel: s, Identity: append([]byte("shm"), identity...), OwnerChecked: !s.inFolder}
}

func (s *session) Receive(ctx context.Context) (wire.Message, error) {
	for {
		s.reading.Lock()
		m, err := wire.Message{}, s.err
		if len(s.inbox) > 0 {
			m, err = s.inbox[0], nil
			s.inbox = s.inbox[:copy(s.inbox, s.inbox[1:])]
		}
		s.reading.Unlock()
		if err = cmp.Or(err, ctx.Err()); m.Kind != 0 {
			return m, nil
		} else if err != nil {
			return m, err
		}
		stop := context.AfterFunc(ctx, s.interrupt)
		err = s.raw.Read(s.readSome)
		stop()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			_ = s.socket.SetReadDeadline(time.Time{})
		} else if err != nil {
			s.fail(err)
		}
	}
}

// interrupt makes Receive look again.
func (s *session) interrupt() { _ = s.socket.SetReadDeadline(sock.LongAgo) }

func (s *session) fail(err error) {
	s.reading.Lock()
	s.err = cmp.Or(s.err, err)
	s.reading.Unlock()
	s.interrupt()
}

// maxInbox is how many messages are read ahead of Receive.
const maxInbox = 256

var errPeerLeft = reason.New(reason.PathFailed, "the peer has ended its session")

// drain reads until the socket is empty, or reports that it has read enough for now: a
// peer may send doorbells without end. The caller holds reading.
func (s *session) drain(fd uintptr) (more bool) {
	for range maxInbox * wire.MessageSize / len(s.in) {
		if s.err != nil || !s.readOnce(fd) {
			return false
		}
	}
	return true
}

func (s *session) readOnce(fd uintptr) (more bool) {
	n, file, errno := peek(fd, s.in[s.have:])
	switch {
	case errno == unix.EAGAIN:
		s.peeked.caughtUp(fd, s.in[s.have:])
		return false
	case errno != 0 || n == 0:
		s.err = errPeerLeft
		if cause := s.sendErr.Load(); cause != nil {
			s.err = *cause
		}
		return false
	}
	rest, hasFile := s.in[:s.have+n], file != noFile
	for ; s.err == nil && len(rest) >= wire.MessageSize; rest = rest[wire.MessageSize:] {
		var m wire.Message
		switch m, s.err = wire.ParseMessage((*[wire.MessageSize]byte)(rest)); {
		case s.err != nil:
		case len(rest) == wire.MessageSize && (m.Kind == wire.Chunk || m.Kind == wire.File):
			s.dispatch(m, file) // a read ends with the message that has a descriptor
			file = noFile
		default:
			s.dispatch(m, noFile)
		}
	}
	if s.have = copy(s.in[:], rest); file != noFile {
		_ = unix.Close(file)
	}
	s.peeked.add(fd, n, hasFile, s.in[s.have:])
	return true
}

const noFile = -1

func (s *session) dispatch(m wire.Message, fd int) {
	switch m.Kind {
	case wire.Doorbell:
		s.arena.answer(m)
	case wire.Chunk:
		s.err = s.arena.receive(m, fd)
	case wire.File:
		s.files[m.Link].keep(fd)
	default:
		s.inbox = append(s.inbox, m)
	}
}

func (s *session) OfferLink(spec link.Spec) (wire.Token, func(context.Context) (*link.Link, error), error) {
	place, l, err := s.arena.allocate(spec)
	return place.token(), func(context.Context) (*link.Link, error) { return l, nil }, err
}

func (s *session) JoinLink(_ context.Context, spec link.Spec, token wire.Token, _ uint16) (*link.Link, error) {
	return s.arena.join(spec, placeOf(token))
}

func (s *session) Close() {
	s.close.Do(func() {
		s.reading.Lock()
		_ = s.raw.Control(func(fd uintptr) { s.peeked.discard(fd, s.in[s.have:]) }) // or the peer would see a reset
		s.reading.Unlock()
		_ = s.socket.Close()
		s.fail(net.ErrClosed)
		spin.Forget(&s.arena)
		s.arena.close()
		s.dropBacklog()
		descriptors.Add(-1)
	})
}
