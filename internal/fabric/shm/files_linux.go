package shm

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/fabric"
)

// Files passes shared memory to the peer of a link, on the bell's socket.
type Files struct {
	bell *bell
	peer unix.Ucred

	mu        sync.Mutex
	unclaimed []int
	closed    bool
}

// FilesOf returns nil unless l is a link of this package. Until it is called,
// descriptors from the peer are dropped.
func FilesOf(l fabric.Link) *Files {
	own, ok := l.(*link)
	if !ok {
		return nil
	}
	f := &Files{bell: &own.bell, peer: own.peer}
	own.bell.files.Store(f)
	return f
}

// SameUser reports whether the peer was this process's user when it connected.
func (f *Files) SameUser() bool { return f.peer.Uid == uint32(os.Geteuid()) }

// PeerExited reports whether the peer's process is known to run no more. One that
// has no id in this process's namespace never is.
func (f *Files) PeerExited() bool {
	pidfd, err := unix.PidfdOpen(int(f.peer.Pid), 0)
	if err != nil {
		return errors.Is(err, unix.ESRCH)
	}
	defer func() { _ = unix.Close(pidfd) }()
	n, _ := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
	return n > 0
}

// Send lets the peer map m, and returns the id by which it can ask for it.
func (f *Files) Send(m *Memory, writable bool) (id FileID, err error) {
	fd := m.fd
	if !writable {
		if fd, err = m.reopenReadOnly(); err != nil {
			return 0, err
		}
		defer func() { _ = unix.Close(fd) }()
	}
	closed := f.bell.raw.Control(func(socket uintptr) {
		err = unix.Sendmsg(int(socket), []byte{0}, unix.UnixRights(fd), nil, unix.MSG_NOSIGNAL|unix.MSG_DONTWAIT)
	})
	return idOf(fd), cmp.Or(closed, os.NewSyscallError("sendmsg", err))
}

// Map maps memory that the peer has sent. The caller unmaps it with
// fabric.UnmapPages.
func (f *Files) Map(id FileID, size int, writable bool) ([]byte, error) {
	fd, ok := f.claim(id)
	if !ok {
		return nil, errors.New("the peer's memory has not come")
	}
	defer func() { _ = unix.Close(fd) }()
	if err := checkMemory(fd, size); err != nil {
		return nil, err
	}
	return mapMemory(fd, size, writable)
}

// Decline drops memory that the peer has sent, in place of Map.
func (f *Files) Decline(id FileID) {
	if fd, ok := f.claim(id); ok {
		_ = unix.Close(fd)
	}
}

// claim takes the oldest descriptor of a file, which the caller closes.
func (f *Files) claim(id FileID) (fd int, ok bool) {
	_ = f.bell.raw.Control(func(socket uintptr) { f.receive(int(socket)) })
	// That may have taken a ring of the bell before Go's poller saw it.
	f.bell.wake(fabric.Reading)
	f.bell.wake(fabric.Writing)

	f.mu.Lock()
	defer f.mu.Unlock()
	i := slices.IndexFunc(f.unclaimed, func(fd int) bool { return idOf(fd) == id })
	if i < 0 {
		return 0, false
	}
	fd = f.unclaimed[i]
	f.unclaimed = slices.Delete(f.unclaimed, i, i+1)
	return fd, true
}

// receive empties the socket, and keeps the descriptors.
func (f *Files) receive(socket int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	var data [4 * drainEvery]byte
	for range 2 * MaxUnclaimed { // a read ends at each descriptor
		var control [64]byte
		n, controlLen, _, _, err := unix.Recvmsg(socket, data[:], control[:unix.CmsgLen(4)], unix.MSG_CMSG_CLOEXEC)
		if err != nil || n == 0 {
			return
		}
		for _, fd := range descriptorsIn(control[:controlLen]) {
			if f.closed || len(f.unclaimed) == MaxUnclaimed {
				_ = unix.Close(fd)
			} else {
				f.unclaimed = append(f.unclaimed, fd)
			}
		}
	}
}

// Close drops the descriptors that nobody has asked for.
func (f *Files) Close() {
	f.mu.Lock()
	defer f.mu.Unlock()
	for _, fd := range f.unclaimed {
		_ = unix.Close(fd)
	}
	f.unclaimed, f.closed = nil, true
}

func descriptorsIn(control []byte) (all []int) {
	messages, _ := unix.ParseSocketControlMessage(control)
	for _, message := range messages {
		fds, _ := unix.ParseUnixRights(&message)
		all = append(all, fds...)
	}
	return all
}

func idOf(fd int) FileID {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)
	return FileID(stat.Ino)
}
