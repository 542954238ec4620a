package shm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/ringbuf"
)

type role uint8

const (
	dialer role = iota
	listener
)

// defaultRing holds a burst of several large writes and still fits, with the
// buffers on both ends, in a core's second-level cache.
const defaultRing ringbuf.Size = 512 << 10

const noFile = -1

// session is a connection through the Unix door. The listener makes the memory
// and sends its descriptor with its grant.
type session struct {
	socket   *os.File
	fd       int // the socket's
	raw      syscall.RawConn
	role     role
	settings *settings.Settings
	peer     unix.Ucred

	incoming fabric.Message
	received int // bytes of incoming

	size  ringbuf.Size
	memfd int
	mem   []byte
}

func newSession(fd int, r role, s *settings.Settings) *session {
	peer, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		peer = &unix.Ucred{Uid: ^uint32(0)} // owns no socket
	}
	socket, raw := adopt(fd)
	return &session{socket: socket, fd: fd, raw: raw, role: r, settings: s, peer: *peer, memfd: noFile}
}

// Affordable keeps half of the process's descriptors for TCP, which needs one a
// connection and not two. The kernel hands out the lowest that is free.
func (s *session) Affordable() error {
	var limit unix.Rlimit
	if unix.Getrlimit(unix.RLIMIT_NOFILE, &limit) == nil && uint64(s.fd) > limit.Cur/2 {
		return reason.New(reason.Busy, fmt.Sprintf("this process uses half of its %d open files", limit.Cur))
	}
	return nil
}

func (s *session) Admit(context.Context) error { return nil }

func (s *session) Refuse(reason.Code) bool { return false }

func (s *session) Send(_ context.Context, m *fabric.Message) error { return s.send(m, nil) }

func (s *session) Grant(_ context.Context, m *fabric.Message) error {
	if s.role == dialer {
		return s.send(m, nil)
	}
	return s.send(m, unix.UnixRights(s.memfd))
}

// send never waits: a socket's buffer holds many more than MaxMessages.
func (s *session) send(m *fabric.Message, rights []byte) (err error) {
	closed := s.raw.Control(func(fd uintptr) {
		err = unix.Sendmsg(int(fd), m[:], rights, nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	})
	return cmp.Or(closed, os.NewSyscallError("sendmsg", err))
}

func (s *session) Receive(ctx context.Context, m *fabric.Message) error {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = s.socket.SetReadDeadline(sock.LongAgo)
		close(interrupted)
	})
	var err error
	waitErr := s.raw.Read(func(fd uintptr) bool {
		for err = nil; err == nil && s.received < len(s.incoming); {
			err = s.receiveSome(int(fd))
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	if !stop() {
		<-interrupted
		_ = s.socket.SetReadDeadline(time.Time{})
	}
	if waitErr != nil {
		return cmp.Or(ctx.Err(), waitErr)
	}
	if err == nil {
		*m, s.received = s.incoming, 0
	}
	return err
}

func (s *session) receiveSome(fd int) error {
	// Only the dialer takes a descriptor. The kernel closes those for which
	// there is no room.
	var control []byte
	if s.role == dialer {
		control = make([]byte, unix.CmsgLen(4))
	}
	n, controlLen, _, _, err := unix.Recvmsg(fd, s.incoming[s.received:], control, unix.MSG_CMSG_CLOEXEC)
	switch {
	case errors.Is(err, unix.EAGAIN):
		return err
	case err != nil:
		return os.NewSyscallError("recvmsg", err)
	case n == 0:
		return fmt.Errorf("the peer left the door: %w", io.ErrUnexpectedEOF)
	}
	s.received += n
	for _, fd := range descriptorsIn(control[:controlLen]) {
		s.closeMemfd()
		s.memfd = fd
	}
	return nil
}

// Identity is the same for every session, since a relay does not get past Vouch.
func (s *session) Identity() []byte { return []byte("shm") }

func (s *session) Vouch(tcp fabric.Ends) error {
	owner, err := sock.Owner(tcp.Reversed())
	if err != nil {
		return reason.Wrap(reason.Untrusted, "finding the owner of the peer's TCP socket", err)
	}
	if owner != sock.UID(s.peer.Uid) {
		return reason.New(reason.Untrusted,
			fmt.Sprintf("user %d is at the door, but user %d has the TCP connection", s.peer.Uid, owner))
	}
	if owner == unmappedUser() {
		return reason.New(reason.Untrusted, "the peer's user has no id in this user namespace")
	}
	return nil
}

// unmappedUser returns the id that stands for every user whom this namespace
// has no id for, so that two users with it need not be the same. In a namespace
// that knows all users it returns an id that nobody has.
var unmappedUser = sync.OnceValue(func() sock.UID {
	ids, err := os.ReadFile("/proc/self/uid_map")
	if err != nil || strings.Join(strings.Fields(string(ids)), " ") == "0 0 4294967295" {
		return ^sock.UID(0)
	}
	overflow := sock.UID(65534)
	if text, err := os.ReadFile("/proc/sys/kernel/overflowuid"); err == nil {
		_, _ = fmt.Sscan(string(text), &overflow)
	}
	return overflow
})

func (s *session) RingSize() ringbuf.Size {
	return cmp.Or(ringbuf.Size(s.settings.RingSize), defaultRing)
}

func (s *session) Reserve(size ringbuf.Size) (err error) {
	s.size = size
	if s.role == dialer {
		return nil
	}
	if s.memfd, err = createMemory(memoryBytes(size)); err != nil {
		return err
	}
	s.mem, err = mapMemory(s.memfd, memoryBytes(size), true)
	return err
}

func (s *session) Attach() (err error) {
	defer s.closeMemfd()
	if s.role == listener {
		return nil
	}
	if s.memfd == noFile {
		return errors.New("no memory came with the grant; this process may be out of descriptors")
	}
	if err := checkMemory(s.memfd, memoryBytes(s.size)); err != nil {
		return err
	}
	s.mem, err = mapMemory(s.memfd, memoryBytes(s.size), true)
	return err
}

func (s *session) Link(context.Context) (fabric.Link, error) {
	return newLink(s.mem, s.size, s.role, s.socket, s.raw, s.peer), nil
}

func (s *session) closeMemfd() {
	if s.memfd != noFile {
		_ = unix.Close(s.memfd)
		s.memfd = noFile
	}
}

func (s *session) Close() {
	_ = s.socket.Close()
	s.closeMemfd()
	if s.mem != nil {
		_ = unix.Munmap(s.mem)
		s.mem = nil
	}
}
