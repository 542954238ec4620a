package shm

import (
	"cmp"
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/memfd"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/wire"
)

// backlog is what a session's socket has had no room for.
type backlog struct {
	bytes  []byte
	chunks []waitingChunk
}

// waitingChunk is memory whose descriptor goes with the message at an offset in the backlog.
type waitingChunk struct {
	offset int
	memory *memfd.Memory
}

// What may wait for a peer to read grows with its links, so that one without streams
// cannot take much memory. The base holds the answers to a full queue of calls.
const (
	baseBacklog = 2 << 20
	linkBacklog = 1 << 10
)

// sendSome makes one system call. A message with a descriptor goes alone.
func (b *backlog) sendSome(socket uintptr) unix.Errno {
	next := b.bytes
	if len(b.chunks) > 0 {
		next = next[:b.chunks[0].offset]
	}
	n, errno := wire.MessageSize, unix.Errno(0)
	if len(next) > 0 {
		n, errno = send(socket, next)
	} else {
		errno = b.sendChunk(socket)
	}
	if errno == 0 {
		b.advance(n)
	}
	return errno
}

func (b *backlog) sendChunk(socket uintptr) (errno unix.Errno) {
	memory := b.chunks[0].memory
	err := memory.Lend(true, func(fd int) error { return sendWithFile(socket, b.bytes[:wire.MessageSize], fd) })
	if errors.As(err, &errno) {
		return errno
	}
	memory.CloseFile()
	b.chunks = b.chunks[1:]
	return 0
}

// keptBacklog is the most room that an empty backlog keeps.
const keptBacklog = 32 * wire.MessageSize

func (b *backlog) advance(n int) {
	for i := range b.chunks {
		b.chunks[i].offset -= n
	}
	switch {
	case n < len(b.bytes):
		b.bytes = b.bytes[n:]
	case cap(b.bytes) > keptBacklog:
		b.bytes = nil
	default:
		b.bytes = b.bytes[:0]
	}
}

func (b *backlog) drop() {
	for _, c := range b.chunks {
		c.memory.CloseFile()
	}
	*b = backlog{}
}

func (s *session) Send(messages ...wire.Message) {
	s.sending.Lock()
	defer s.sending.Unlock()
	for i := range messages {
		s.out.bytes = messages[i].Append(s.out.bytes)
	}
	s.startFlush()
}

// startFlush sends the backlog now or, if the socket is full, once it has room. The caller holds sending.
func (s *session) startFlush() {
	if len(s.out.bytes) > min(link.MaxBacklog, baseBacklog+linkBacklog*int(s.arena.live.Load())) {
		s.abort(link.ErrBacklog)
		return
	}
	if s.flushing {
		return
	}
	if closed := s.raw.Control(s.flushNow); closed != nil {
		s.out.drop()
	} else if s.flushing {
		go s.flushLater()
	}
}

// flush reports whether nothing is left to send.
func (s *session) flush(fd uintptr) bool {
	for len(s.out.bytes) > 0 {
		switch errno := s.out.sendSome(fd); errno {
		case 0:
		case unix.EAGAIN:
			return false
		case unix.EPIPE, unix.ECONNRESET:
			s.abort(errPeerLeft)
		default:
			s.abort(os.NewSyscallError("sending to the peer", errno))
		}
	}
	return true
}

// abort gives up on the backlog. That may tear a message, so nothing can be sent afterwards.
// Receive returns the first cause, after what the peer has sent so far. The caller holds sending.
func (s *session) abort(cause error) {
	s.sendErr.CompareAndSwap(nil, &cause)
	_ = s.raw.Control(func(fd uintptr) { _ = unix.Shutdown(int(fd), unix.SHUT_RDWR) })
	s.out.drop()
}

func (s *session) flushLater() {
	_ = s.raw.Write(func(fd uintptr) bool {
		s.sending.Lock()
		defer s.sending.Unlock()
		s.flushing = !s.flush(fd)
		return !s.flushing
	})
}

// sendChunk sends a message with the memory's file, which it closes then. A burst of dials fills
// the socket just when it needs a chunk, so the two wait in the backlog if they must. They
// wait only then, since an error in sending the backlog ends the session, and one here only a link.
func (s *session) sendChunk(m wire.Message, memory *memfd.Memory) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	err := memory.Lend(true, func(fd int) error { return s.sendFileNow(m, fd) })
	if !errors.Is(err, errNoRoom) {
		memory.CloseFile()
		return err
	}
	s.out.chunks = append(s.out.chunks, waitingChunk{len(s.out.bytes), memory})
	s.out.bytes = m.Append(s.out.bytes)
	s.startFlush()
	return nil
}

var errNoRoom = reason.New(reason.Busy, "the peer is behind in reading its session")

// sendFile puts a message with a descriptor into the socket, or neither.
func (s *session) sendFile(m wire.Message, fd int) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	return s.sendFileNow(m, fd)
}

// sendFileNow is that for a caller that holds sending.
func (s *session) sendFileNow(m wire.Message, fd int) (err error) {
	if s.flushing {
		return errNoRoom
	}
	closed := s.raw.Control(func(socket uintptr) { err = sendWithFile(socket, m.Append(nil), fd) })
	if errors.Is(err, unix.EAGAIN) {
		return errNoRoom
	}
	return cmp.Or(closed, os.NewSyscallError("sendmsg", err))
}

// dropBacklog is for a session that is closed, and can make no more chunks.
func (s *session) dropBacklog() {
	s.sending.Lock()
	defer s.sending.Unlock()
	s.out.drop()
}

// sendWithFile sends all of a short message with a descriptor, or neither.
func sendWithFile(socket uintptr, p []byte, file int) error {
	return unix.Sendmsg(int(socket), p, unix.UnixRights(file), nil, unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL)
}
