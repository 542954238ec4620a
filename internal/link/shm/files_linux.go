package shm

import (
	"errors"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/memfd"
	"github.com/go-rdma/rdma/internal/wire"
)

// files implements [link.Files]. Until it is opened, descriptors for its link are dropped.
type files struct {
	session   *session
	link      wire.LinkID
	unclaimed []int // under the session's reading lock
}

func (s *session) openFiles(id wire.LinkID) *files {
	s.reading.Lock()
	defer s.reading.Unlock()
	f := &files{session: s, link: id}
	s.files[id] = f
	return f
}

// keep takes over a descriptor. f may be nil.
func (f *files) keep(fd int) {
	switch {
	case fd == noFile:
	case f == nil || len(f.unclaimed) == link.MaxUnclaimed:
		_ = unix.Close(fd)
	default:
		f.unclaimed = append(f.unclaimed, fd)
	}
}

func (f *files) Send(m *memfd.Memory, writable bool) (id memfd.ID, err error) {
	err = m.Lend(writable, func(fd int) error {
		id = memfd.IDOf(fd)
		return f.session.sendFile(wire.Message{Kind: wire.File, Link: f.link}, fd)
	})
	return id, err
}

func (f *files) Map(id memfd.ID, size int, writable bool) ([]byte, error) {
	fd := f.claim(id)
	if fd == noFile {
		return nil, errors.New("the peer's memory has not come")
	}
	defer func() { _ = unix.Close(fd) }()
	return memfd.Map(fd, size, writable)
}

// claim takes the oldest descriptor of a file, which the caller closes. The peer has
// sent it before it spoke of it, so it is in the socket if it is not here.
func (f *files) claim(id memfd.ID) int {
	s := f.session
	s.reading.Lock()
	defer s.reading.Unlock()
	for more := true; ; {
		if i := slices.IndexFunc(f.unclaimed, func(fd int) bool { return memfd.IDOf(fd) == id }); i >= 0 {
			fd := f.unclaimed[i]
			f.unclaimed = slices.Delete(f.unclaimed, i, i+1)
			return fd
		}
		if !more || s.err != nil || len(s.inbox) > 16*maxInbox {
			return noFile
		}
		more = false
		_ = s.raw.Control(func(fd uintptr) { more = s.readOnce(fd) })
		s.interrupt() // that may have taken a message before Go's poller saw it
	}
}

func (f *files) SameUser() bool { return f.session.peer.Uid == uint32(os.Geteuid()) }

// PeerExited never reports a process that has no id in this one's namespace.
func (f *files) PeerExited() bool {
	pidfd, err := unix.PidfdOpen(int(f.session.peer.Pid), 0)
	if err != nil {
		return errors.Is(err, unix.ESRCH)
	}
	defer func() { _ = unix.Close(pidfd) }()
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
	return n > 0
}

func (f *files) Close() {
	s := f.session
	s.reading.Lock()
	defer s.reading.Unlock()
	for _, fd := range f.unclaimed {
		_ = unix.Close(fd)
	}
	if f.unclaimed = nil; s.files[f.link] == f {
		delete(s.files, f.link)
	}
}
