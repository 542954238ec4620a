package conn

import (
	"net"
	"reflect"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/sock"
)

// SyscallConn implements [syscall.Conn].
//
// Control gets the lifeline, for its options. It must not read or write it.
//
// On Linux, Read and Write get a Unix socket that stands in for the stream during one call
// of their function. It has the stream's next bytes, its end or its reset, and its room for
// writing. What the function reads there is taken from the stream, and what it writes is sent.
func (c *Conn) SyscallConn() (syscall.RawConn, error) {
	socket, err := c.s.lifeline.SyscallConn()
	if err != nil {
		return nil, err
	}
	return rawConn{c, socket}, nil
}

// rawConn does not embed the socket's, in which package os would find the descriptor for
// sendfile and splice. Other systems than Linux never get a link, so there it only passes
// calls on, and keeps the Conn from being collected.
type rawConn struct {
	c      *Conn
	socket syscall.RawConn
}

func (r rawConn) Read(f func(fd uintptr) bool) error {
	if sock.Unsupported != nil {
		defer runtime.KeepAlive(r.c)
		return r.socket.Read(f)
	}
	if isSendFile(f) {
		return r.c.wrap("raw-read", syscall.EINVAL)
	}
	return r.c.wrap("raw-read", rawOutside(r.c.rawRead, f))
}

// isSendFile reports whether f is package net's attempt at sendfile, which Go 1.26 makes for
// each io.CopyN to a TCP connection. That fails on any socket, and package net then uses Read.
// A stand-in for it would make a copy of 4 KiB take eight times as long.
func isSendFile(f func(uintptr) bool) bool {
	return strings.HasPrefix(runtime.FuncForPC(reflect.ValueOf(f).Pointer()).Name(), "net.sendFile.")
}

func (r rawConn) Write(f func(fd uintptr) bool) error {
	if sock.Unsupported != nil {
		defer runtime.KeepAlive(r.c)
		return r.socket.Write(f)
	}
	return r.c.wrap("raw-write", rawOutside(r.c.rawWrite, f))
}

func (r rawConn) Control(f func(fd uintptr)) error {
	defer runtime.KeepAlive(r.c)
	s := r.c.s
	if s.rd.has(closed) { // the lifeline may outlast Close
		return &net.OpError{Op: "raw-control", Net: s.network, Addr: s.local, Err: net.ErrClosed}
	}
	r.c.beginControl()
	defer r.c.endControl()
	return r.socket.Control(func(fd uintptr) {
		linger := sock.LingerOf(fd)
		if f(fd); sock.LingerOf(fd) != linger {
			s.adoptLinger(fd)
		}
	})
}

// beginControl puts the program's keepalive on the lifeline. The lock is not held for the
// program's function, which may be slow, or set options through the Conn.
func (c *Conn) beginControl() {
	k := &c.s.keepAlive
	k.mu.Lock()
	defer k.mu.Unlock()
	if c.controls++; c.controls == 1 {
		c.s.restoreKeepAlive()
	}
}

// endControl takes the lifeline's keepalive for the program's.
func (c *Conn) endControl() {
	s, k := c.s, &c.s.keepAlive
	k.mu.Lock()
	defer k.mu.Unlock()
	if c.controls--; c.controls > 0 {
		return
	}
	if program := k.replaced; program != nil { // meanwhile, so the program has set what is not ours
		if now, err := sock.KeepAliveOf(s.lifeline); err == nil {
			ours := whileBusy(*program)
			adopt(&program.On, ours.On, now.On)
			adopt(&program.Idle, ours.Idle, now.Idle)
			adopt(&program.Interval, ours.Interval, now.Interval)
			adopt(&program.Count, ours.Count, now.Count)
			adopt(&program.UserTimeout, ours.UserTimeout, now.UserTimeout)
		}
		s.restoreKeepAlive()
	}
	if k.busyFor > 0 {
		s.replaceKeepAlive()
	}
}

func adopt[T comparable](setting *T, was, is T) {
	if is != was {
		*setting = is
	}
}

// adoptLinger takes the lifeline's linger time for the program's, unless it may be the writer's.
func (s *stream) adoptLinger(fd uintptr) {
	w := &s.wr
	if !w.turn.TryLock() {
		return
	}
	if !w.unsafe {
		s.linger.Store(int64(sock.LingerOf(fd)))
	}
	// The chores may close the lifeline, which waits for this call of Control.
	if w.turn.Unlock(); w.choresDue.Load() {
		go s.doWritersChores()
	}
}

// lookAgain is how soon a raw call's function is called again when no event would tell that
// it can go on.
const lookAgain = 10 * time.Millisecond
