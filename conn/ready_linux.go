package conn

import (
	"io"
	"net"
	"os"
	"syscall"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/path"
)

// BufferPool lends buffers of a given length.
type BufferPool interface {
	Get(length int) *[]byte
	Put(*[]byte)
}

// ReadyReader reads a connection, and holds no buffer while it waits. It is for the packages
// of this module.
type ReadyReader struct {
	c      *Conn
	socket syscall.RawConn
	try    func(fd uintptr) bool // trySocket, bound once so that a read allocates nothing
	call   socketRead            // guarded by the reader's turn
}

// socketRead has the arguments and the results of a read from the lifeline.
type socketRead struct {
	pool        BufferPool
	size, limit int // of the buffer, and of what may be read into it

	buf *[]byte // nil unless n is positive
	n   int
	err error
}

// NewReadyReader returns a reader of c, whose other ways to read go on working.
func NewReadyReader(c *Conn) *ReadyReader {
	rr := &ReadyReader{c: c}
	rr.socket, _ = c.s.lifeline.SyscallConn() // fails for a nil socket only
	rr.try = rr.trySocket
	return rr
}

// Read is [Conn.Read] into a buffer of the given size, which it takes from pool once there are
// bytes. It returns a buffer only with bytes in it, and the caller gives that back.
func (rr *ReadyReader) Read(size int, pool BufferPool) (buf *[]byte, n int, err error) {
	if size == 0 {
		_, err = rr.c.Read(nil)
		return nil, 0, err
	}
	buf, n, err = rr.read(size, pool)
	return buf, n, rr.c.wrap("read", err)
}

func (rr *ReadyReader) read(size int, pool BufferPool) (buf *[]byte, n int, err error) {
	s, r := rr.c.s, &rr.c.s.rd
	if r.has(closed) {
		return nil, 0, net.ErrClosed
	}
	if r.turn.Lock(); !r.onlyCopies() && bubble.Inside() {
		s.leaveReader()
		return rr.readOutside(size, pool)
	}
	defer s.leaveReader()
	for n == 0 && err == nil {
		// This waits for all but the bytes that go straight from the lifeline to the program.
		var ring []byte
		if ring, _, err = s.next(nil, true); err != nil {
			break
		}
		if ring != nil {
			buf = pool.Get(size)
			n = s.copyRing(*buf, ring)
		} else if direct := s.directBytes(); direct > 0 {
			buf, n, err = rr.readSocket(socketRead{pool: pool, size: size, limit: min(size, direct)})
		} else {
			buf = pool.Get(size)
			n, err = s.readNow(*buf)
		}
		if n == 0 && buf != nil {
			pool.Put(buf)
			buf = nil
		}
	}
	return buf, n, err
}

// readOutside is apart from its caller so that it makes no closure.
func (rr *ReadyReader) readOutside(size int, pool BufferPool) (buf *[]byte, n int, err error) {
	bubble.Leave(func() { buf, n, err = rr.read(size, pool) })
	return buf, n, err
}

// directBytes returns how many of the stream's next bytes can be read straight from the lifeline.
func (s *stream) directBytes() int {
	if s.rd.lease != nil || s.rd.has(hasAhead) {
		return 0
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.path.Reader.Next() != path.ReadDirect {
		return 0
	}
	return s.path.Reader.Direct()
}

// readSocket is a direct, blocking [stream.readSocket], with the same system calls.
func (rr *ReadyReader) readSocket(call socketRead) (buf *[]byte, n int, err error) {
	s := rr.c.s
	rr.call = call
	err = rr.socket.Read(rr.try)
	call, rr.call = rr.call, socketRead{}
	switch {
	case err != nil:
		return nil, 0, s.lifelineEnded(unwrapOp(err))
	case call.err != nil:
		return nil, 0, s.lifelineEnded(call.err)
	}
	s.mu.Lock()
	n = s.path.Reader.Received((*call.buf)[:call.n])
	s.mu.Unlock()
	s.count(&s.rd.half, n)
	return call.buf, n, nil
}

// trySocket reads what has arrived, and reports false if nothing has.
func (rr *ReadyReader) trySocket(fd uintptr) bool {
	call := &rr.call
	buf := call.pool.Get(call.size)
	n, err := syscall.Read(int(fd), (*buf)[:call.limit])
	for err == syscall.EINTR {
		n, err = syscall.Read(int(fd), (*buf)[:call.limit])
	}
	if n > 0 {
		call.buf, call.n = buf, n
		return true
	}
	call.pool.Put(buf)
	switch err {
	case syscall.EAGAIN:
		return false
	case nil:
		call.err = io.EOF
	default:
		call.err = os.NewSyscallError("read", err)
	}
	return true
}
