// Package iocopy implements ReadFrom and WriteTo for a stream that has rings. It
// knows files, sockets and pipes, and nothing of the path that the stream is on.
//
// The reference is *net.TCPConn on Linux. That sends a regular file with sendfile,
// which takes from the file only what the socket takes, reads an O_DIRECT file
// into aligned pages, and keeps other writes out until it is done. It splices
// from one stream socket to another, or to a file. Other copies go through
// io.Copy's buffer.
//
// The ring itself is handed only to readers and writers that just move bytes and
// accept a slice of any length: memory, stored files, pipes and stream sockets.
// Any other gets a private buffer, since the peer can see and change the ring at
// any time. A reader may use the whole slice as scratch space, a writer may look
// at it twice, and the end of the ring would cut a datagram or a device's record.
package iocopy

import (
	"io"
	"net"
	"os"
	"reflect"
	"sync"
	"syscall"
)

const (
	// pieceSize is the size of io.Copy's buffer. So it is the largest datagram
	// that TCP's copy writes, and the most that it drops when a write fails.
	pieceSize = 32 << 10
	// bufferSize is how much of a file sendfile reads at a time.
	bufferSize = 64 << 10
	// blockSize is a multiple of what O_DIRECT asks of offsets, lengths and addresses.
	blockSize = 4 << 10
)

// A buffer starts at a multiple of blockSize.
type buffer = *[bufferSize]byte

var buffers = sync.Pool{New: func() any {
	b := make([]byte, bufferSize+blockSize)
	return buffer(b[-reflect.ValueOf(b).Pointer()%blockSize:])
}}

func getBuffer() buffer {
	b, _ := buffers.Get().(buffer)
	return b
}

// kind is what a reader or writer is, as far as a copy must know.
type kind int

const (
	other     kind = iota
	stream         // a pipe or a stream socket
	stored         // a regular file or a block device
	direct         // the same, opened with O_DIRECT
	generated      // a regular file that claims to be empty, as those in /proc do
)

// classify returns the kind of a reader or writer, and a file's descriptor.
func classify(v any) (kind, syscall.RawConn) {
	c, ok := v.(syscall.Conn)
	if !ok {
		return other, nil
	}
	if socket, ok := v.(net.Conn); ok {
		if isStandard(v) && isStream(socket.LocalAddr()) {
			return stream, nil
		}
		return other, nil
	}
	raw, err := c.SyscallConn()
	if err != nil {
		return other, nil
	}
	return kindOf(raw), raw
}

// ReadsFile reports whether [ReadFrom] reads a stored file itself, and calls no Read of r's.
func ReadsFile(r io.Reader) bool {
	if limited, ok := r.(*io.LimitedReader); ok {
		r = limited.R
	}
	k, _ := classify(r)
	return k == stored || k == direct
}

// WritesFile reports whether w is a stored file of the standard library's.
func WritesFile(w io.Writer) bool {
	k, _ := classify(w)
	return (k == stored || k == direct || k == generated) && isStandard(w)
}

func isStream(a net.Addr) bool { return a != nil && (a.Network() == "tcp" || a.Network() == "unix") }

// isStandard reports whether v is a file or socket of the standard library. It
// goes by package, because io.Copy hides those behind unexported types.
func isStandard(v any) bool {
	t := reflect.TypeOf(v)
	if t.Kind() == reflect.Pointer {
		t = t.Elem()
	}
	return t.PkgPath() == "os" || t.PkgPath() == "net"
}

// unhide returns the *os.File behind such a type. Go 1.24's sendfile takes no other.
func unhide(r io.Reader) io.Reader {
	if v := reflect.ValueOf(r); v.Kind() == reflect.Struct && isStandard(r) {
		if field := v.FieldByName("File"); field.IsValid() && field.CanInterface() {
			if file, ok := field.Interface().(*os.File); ok {
				return file
			}
		}
	}
	return r
}

func ignoreEOF(err error) error {
	if err == io.EOF {
		return nil
	}
	return err
}
