package shell

import (
	"errors"
	"net"
	"runtime"
	"sync"
	"syscall"
	"weak"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// streams has a weak pointer for each lifeline's descriptor and each sentinel. A stream that
// is dropped leaves the first until the number is used again.
var streams sync.Map

func register(fd int, s *stream)   { streams.Store(fd, weak.Make(s)) }
func unregister(fd int, s *stream) { streams.CompareAndDelete(fd, weak.Make(s)) }

func registerForLife(sentinel int, s *stream) bool {
	_, taken := streams.LoadOrStore(sentinel, weak.Make(s))
	if !taken {
		runtime.AddCleanup(s, func(sentinel int) { streams.Delete(sentinel) }, sentinel)
	}
	return !taken
}

func lookUp(number int) *stream {
	value, _ := streams.Load(number)
	pointer, _ := value.(weak.Pointer[stream])
	return pointer.Value()
}

// descriptorOf returns -1 for a socket that has been closed.
func descriptorOf(socket syscall.Conn) int {
	number := -1
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { number = int(fd) })
	}
	return number
}

// holderOf returns the stream whose lifeline a descriptor is, if any.
func holderOf(fd int) *stream {
	if s := lookUp(fd); s != nil && descriptorOf(conn.Lifeline(s.conn)) == fd {
		return s
	}
	return nil
}

// listeners has the socket of each open listener, by its descriptor.
var listeners sync.Map

// handOnListener tells the engine, if the descriptor is a listener's, that others may accept there.
func handOnListener(fd int) {
	value, _ := listeners.Load(fd)
	if l, ok := value.(*net.TCPListener); ok {
		process.Engine.HandedOn.Store(l.Addr(), true)
	}
}

var errHandedOn = reason.New(reason.HandedOn, "the program has duplicated the connection's descriptor, or given it to epoll or to another process")

// pin keeps a stream on bare TCP for good, unless it has left that. The caller holds mu.
func (s *stream) pin() bool {
	if !s.pinned.Load() && !s.closed.Load() && s.relay.Load() == nil && conn.Pin(s.conn, errHandedOn) {
		s.pinned.Store(true)
	}
	return s.pinned.Load()
}

// Duplicate implements [api.Descriptors].
func (Engine) Duplicate(fd int) (int, syscall.Errno) {
	s := holderOf(fd)
	if s == nil {
		handOnListener(fd)
		return fd, 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.pin():
		return fd, 0
	case s.closed.Load():
		return -1, syscall.EBADF
	case s.relay.Load() == nil:
		if err := s.startRelay(); err != nil {
			errno := syscall.EIO
			errors.As(err, &errno)
			return -1, errno
		}
	}
	return descriptorOf(s.relay.Load().near), 0
}

// Share implements [api.Descriptors]. Its refusal is the kernel's for a file that cannot be polled.
func (Engine) Share(fd, epoll int) syscall.Errno {
	if sock.IsWatchers(epoll) {
		return 0
	}
	s := holderOf(fd)
	if s == nil {
		handOnListener(fd)
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.pin() {
		return syscall.EPERM
	}
	return 0
}
