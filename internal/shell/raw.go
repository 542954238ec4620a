package shell

import (
	"iter"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/shell/api"
)

// gRPC does all its reading inside SyscallConn().Read, where the library's stand-in socket would
// cost more than TCP. So here the function gets a sentinel, and package syscall asks the engine.

func (s *stream) SyscallConn() (syscall.RawConn, error) { return rawConn{s}, nil }

type rawConn struct{ s *stream }

// rawOf leaves a pinned stream out of it, since the program may read that by its descriptor too.
func (r rawConn) rawOf(e endpoint) syscall.RawConn {
	if r.s.pinned.Load() {
		e = conn.Lifeline(r.s.conn)
	}
	raw, _ := e.SyscallConn() // fails for a nil socket only
	return raw
}

func (r rawConn) Control(f func(fd uintptr)) error {
	e := endpoint(r.s.conn)
	if r.s.closed.Load() { // a relay keeps the connection open
		e = r.s.endpoint()
	}
	raw, _ := e.SyscallConn() // fails for a nil socket only
	return raw.Control(f)
}

func (r rawConn) Write(f func(fd uintptr) bool) (err error) {
	e := r.s.enter(&r.s.writing)
	defer r.s.leave(&r.s.writing, e, &err)
	return r.rawOf(e).Write(f)
}

func (r rawConn) Read(f func(fd uintptr) bool) (err error) {
	s := r.s
	e := s.enter(&s.reading)
	defer s.leave(&s.reading, e, &err)
	if c, direct := e.(*conn.Conn); direct && !s.pinned.Load() {
		var done bool
		if done, err = conn.ReadInPlace(c, func(in *conn.Input) bool { return s.offer(in, f) }); done {
			return err
		}
	}
	return r.rawOf(e).Read(f)
}

// rawRead is the call of a raw read's function that is in progress.
type rawRead struct {
	sentinel int // guarded by the connection's turn to read

	mu    sync.Mutex
	input *conn.Input
}

var (
	firstSentinel = api.FirstSentinel // until TakeOver
	lastSentinel  atomic.Uint32
)

func (s *stream) offer(in *conn.Input, f func(fd uintptr) bool) bool {
	for s.raw.sentinel == 0 {
		if sentinel := firstSentinel + int(lastSentinel.Add(1)%api.SentinelsOfAnEngine); registerForLife(sentinel, s) {
			s.raw.sentinel = sentinel
		}
	}
	s.raw.setInput(in)
	defer s.raw.setInput(nil)
	return f(uintptr(s.raw.sentinel))
}

func (r *rawRead) setInput(in *conn.Input) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.input = in
}

// lockInput returns the raw read that a sentinel belongs to, locked, or nil.
func lockInput(sentinel int) *rawRead {
	s := lookUp(sentinel)
	if s == nil {
		return nil
	}
	if s.raw.mu.Lock(); s.raw.input == nil {
		s.raw.mu.Unlock()
		return nil
	}
	return &s.raw
}

// Receive implements [api.Descriptors].
func (Engine) Receive(sentinel int, p []byte, peek bool) (int, syscall.Errno) {
	r := lockInput(sentinel)
	if r == nil {
		return 0, syscall.EBADF
	}
	defer r.mu.Unlock()
	return r.input.Receive(p, peek)
}

// StandIn implements [api.Descriptors]. The system call has to stay on its caller's stack,
// where its arguments may lie, so the stand-in's function is a coroutine.
func (Engine) StandIn(sentinel int) (fd int, done func(), err syscall.Errno) {
	r := lockInput(sentinel)
	if r == nil {
		return keptSentinel(sentinel)
	}
	next, stop := iter.Pull(func(yield func(uintptr) bool) {
		err = r.input.Show(func(fd uintptr) { yield(fd) })
	})
	standIn, ok := next()
	if !ok {
		r.mu.Unlock()
		return 0, nil, err
	}
	return int(standIn), func() {
		stop()
		r.mu.Unlock()
	}, 0
}

// keptSentinel is for a program that has kept the number past its raw read, as an event loop
// may. That hands the descriptor on.
func keptSentinel(sentinel int) (fd int, done func(), err syscall.Errno) {
	if fd = (Engine{}).Socket(sentinel); fd < 0 {
		return 0, nil, syscall.EBADF
	}
	return fd, func() {}, Engine{}.Share(fd, -1)
}

// Socket implements [api.Descriptors].
func (Engine) Socket(sentinel int) int {
	if s := lookUp(sentinel); s != nil {
		return descriptorOf(conn.Lifeline(s.conn))
	}
	return -1
}
