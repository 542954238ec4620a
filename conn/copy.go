package conn

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"net"
	"reflect"
	"strings"
	"sync"
	"syscall"

	"github.com/go-rdma/rdma/internal/sock"
)

// ReadFrom and WriteTo hand the ring itself to readers and writers that only
// move bytes: files, sockets and memory. Any other gets a private buffer, since
// the peer can see and change the ring at any time. A reader may use the whole
// slice as scratch space, and a writer may look at it twice.

var buffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// fromSystem reports whether v is a file or socket of the standard library. It
// goes by package, because io.Copy hides those behind unexported types.
func fromSystem(v syscall.Conn) bool {
	t := reflect.TypeOf(v)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.PkgPath() == "os" || t.PkgPath() == "net"
}

// readiness returns a function that waits until r.Read would not block and
// reports whether it could, or nil if r must not see the ring.
func readiness(r io.Reader) func() bool {
	switch r := r.(type) {
	case *bytes.Reader, *bytes.Buffer, *strings.Reader:
		return func() bool { return true }
	case *io.LimitedReader:
		if ready := readiness(r.R); ready != nil {
			return func() bool { return r.N <= 0 || ready() }
		}
	case net.PacketConn: // the end of the ring could cut a datagram
		if c, ok := r.(*net.UnixConn); ok && c.LocalAddr() != nil && c.LocalAddr().Network() == "unix" {
			return func() bool { return sock.AwaitInput(c) }
		}
	case syscall.Conn:
		if fromSystem(r) {
			return func() bool { return sock.AwaitInput(r) }
		}
	}
	return nil
}

func (s *stream) readFrom(r io.Reader) (total int64, err error) {
	if v, ok := r.(*net.Buffers); ok {
		return s.writeBuffers(v)
	}
	ready := readiness(r)
	if ready == nil {
		return copyThrough(writerFunc(s.write), r)
	}
	// The wait for input comes first, so that no other call waits behind it.
	for ready() {
		n, err := s.readIntoRing(r)
		if errors.Is(err, errNoRoom) {
			n, err = s.readAndWrite(r)
		}
		if total += int64(n); err != nil {
			return total, ignoreEOF(err)
		}
	}
	n, err := copyThrough(writerFunc(s.write), r)
	return total + n, err
}

var errNoRoom = errors.New("the ring takes nothing now")

func (s *stream) readIntoRing(r io.Reader) (int, error) {
	w := &s.wr
	w.enter()
	defer w.mu.Unlock()
	if w.load() != 0 || !s.refreshCredit() || w.ring.Space().Length == 0 {
		return 0, errNoRoom
	}
	space := w.ring.Space().In(w.memory)
	n, err := r.Read(space[:min(len(space), 2*s.traits.Chunk)])
	s.advance(n)
	s.publish()
	return n, err
}

// readAndWrite makes sure that r has more before it waits for the ring, or fails
// because of it.
func (s *stream) readAndWrite(r io.Reader) (int, error) {
	buf, _ := buffers.Get().(*[64 << 10]byte)
	defer buffers.Put(buf)
	n, readErr := r.Read(buf[:])
	if n == 0 {
		return 0, readErr
	}
	n, err := s.write(buf[:n])
	return n, cmp.Or(err, readErr)
}

func takesRing(w io.Writer) bool {
	switch w := w.(type) {
	case *Conn, *bytes.Buffer, *strings.Builder:
		return true
	case syscall.Conn:
		return fromSystem(w)
	}
	return w == io.Discard
}

func (s *stream) writeTo(w io.Writer) (total int64, err error) {
	for takesRing(w) {
		n, err := s.writeFromRing(w)
		total += int64(n)
		if errors.Is(err, errUseLifeline) {
			break
		}
		if err != nil {
			return total, ignoreEOF(err)
		}
	}
	n, err := copyThrough(w, readerFunc(s.read))
	return total + n, err
}

func (s *stream) writeFromRing(w io.Writer) (int, error) {
	s.rd.mu.Lock()
	defer s.rd.mu.Unlock()
	data, err := s.awaitData()
	if err != nil {
		return 0, err
	}
	n, err := w.Write(data[:min(len(data), 2*s.traits.Chunk)])
	s.consume(n)
	return n, err
}

type (
	readerFunc func([]byte) (int, error)
	writerFunc func([]byte) (int, error)
)

func (f readerFunc) Read(p []byte) (int, error)  { return f(p) }
func (f writerFunc) Write(p []byte) (int, error) { return f(p) }

// copyThrough copies by Read and Write alone, so it cannot come back here.
func copyThrough(w io.Writer, r io.Reader) (int64, error) {
	buf, _ := buffers.Get().(*[64 << 10]byte)
	defer buffers.Put(buf)
	return io.CopyBuffer(writerFunc(w.Write), readerFunc(r.Read), buf[:])
}

func ignoreEOF(err error) error {
	if err == io.EOF {
		return nil
	}
	return err
}
