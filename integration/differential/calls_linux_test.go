package differential

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/rdmanet"
)

// kind is a kind of error. One that has no constant is the error's text.
type kind string

const (
	kindOK           kind = "ok"
	kindEOF          kind = "EOF"
	kindTimeout      kind = "timeout"
	kindClosed       kind = "ErrClosed"
	kindReset        kind = "ECONNRESET"
	kindPipe         kind = "EPIPE"
	kindNotConnected kind = "ENOTCONN"
)

func kindOf(err error) kind {
	switch {
	case err == nil:
		return kindOK
	case err == io.EOF:
		return kindEOF
	case errors.Is(err, os.ErrDeadlineExceeded):
		return kindTimeout
	case errors.Is(err, net.ErrClosed):
		return kindClosed
	case errors.Is(err, syscall.ECONNRESET):
		return kindReset
	case errors.Is(err, syscall.EPIPE):
		return kindPipe
	case errors.Is(err, syscall.ENOTCONN):
		return kindNotConnected
	}
	return kind(err.Error())
}

// shapeOf describes what a program sees of an error without unwrapping it.
func shapeOf(err error) string {
	if e, ok := err.(*net.OpError); ok { //nolint:errorlint // the top level is what counts
		return fmt.Sprintf("*net.OpError{Op: %s, Timeout: %t}", e.Op, e.Timeout())
	}
	return fmt.Sprintf("%T", err)
}

// result is what a call returned.
type result struct {
	N     int
	Kind  kind
	Shape string
	// Dropped is what a copy that failed took from its file and did not count.
	Dropped int
	// Wrong tells of something that no state of a connection allows, such as a wrong byte.
	Wrong string
}

func (r result) String() string { return fmt.Sprintf("%d, %s", r.N, r.Kind) }

// caller makes a program's calls on one end of a connection.
type caller struct {
	conn    rdmanet.Conn
	bare    net.Conn // conn without a planted fault, since WriteBuffers goes by the type
	in, out stream
	// No timeout is due before these times.
	readDue, writeDue atomic.Pointer[time.Time]
}

// call makes a step. offset is where its stream stands.
func (c *caller) call(s step, offset int) result {
	var r result
	var err error
	due := &c.readDue
	switch {
	case s.Op.reads():
		err = c.read(s, offset, &r)
	case s.Op.writes():
		err, due = c.write(s, offset, &r), &c.writeDue
	default:
		err = c.control(s)
	}
	r.Kind, r.Shape = kindOf(err), shapeOf(err)
	if t := due.Load(); r.Kind == kindTimeout && t != nil && time.Now().Before(*t) {
		r.Wrong = "the timeout came before the deadline"
	}
	return r
}

func (c *caller) control(s step) error {
	switch s.Op {
	case opLinger:
		return c.conn.SetLinger(s.Arg)
	case opCloseRead:
		return c.conn.CloseRead()
	case opCloseWrite:
		return c.conn.CloseWrite()
	case opClose:
		return c.conn.Close()
	}
	var t time.Time
	if s.Arg != 0 {
		t = time.Now().Add(time.Duration(s.Arg) * time.Millisecond)
	}
	if s.Arg != distant {
		if s.Op != opWriteDeadline {
			c.readDue.Store(&t)
		}
		if s.Op != opReadDeadline {
			c.writeDue.Store(&t)
		}
	}
	switch s.Op {
	case opReadDeadline:
		return c.conn.SetReadDeadline(t)
	case opWriteDeadline:
		return c.conn.SetWriteDeadline(t)
	default:
		return c.conn.SetDeadline(t)
	}
}

func (c *caller) read(s step, offset int, r *result) error {
	got := checker{stream: c.in, offset: offset}
	var count int64
	var err error
	switch s.Op {
	case opCopyToWriter:
		if count, err = io.Copy(&got, c.conn); got.largest > 32*kiB {
			r.Wrong = fmt.Sprintf("the copy wrote %d bytes at once, and TCP's writes 32 KiB at most", got.largest)
		}
	case opCopyToFile:
		f := scratchFile(nil)
		defer f.Close()
		count, err = io.Copy(f, c.conn)
		buffer, giveBack := borrow(16 * kiB)
		giveBack(min(len(buffer), int(must(io.CopyBuffer(&got, io.NewSectionReader(f, 0, 1<<40), buffer)))))
	default:
		var source io.Reader = c.conn
		if s.Op == opRawRead {
			source = rawOf(c.bare)
		}
		buffer, giveBack := borrow(s.Arg)
		for {
			var n int
			n, err = source.Read(buffer[count:])
			count += int64(n)
			if n > 0 && err != nil || n == 0 && err == nil && s.Arg > 0 {
				r.Wrong = fmt.Sprintf("one Read returned %d, %v", n, err)
			}
			if err != nil || n == 0 || s.Op != opReadFull || int(count) == s.Arg {
				break
			}
		}
		giveBack(must(got.Write(buffer[:count])))
	}
	if s.Op == opCopyToWriter || s.Op == opCopyToFile {
		if err == io.EOF {
			r.Wrong = "the copy returned io.EOF"
		}
		err = cmp.Or(err, io.EOF) // success means that it met the end
	}
	r.N = int(count)
	if r.N != got.offset-offset {
		r.Wrong = fmt.Sprintf("the copy counted %d bytes and wrote %d", r.N, got.offset-offset)
	}
	r.Wrong = cmp.Or(got.wrong, r.Wrong)
	return err
}

func (c *caller) write(s step, offset int, r *result) error {
	data, giveBack := borrow(s.Arg)
	c.out.fill(data, offset)
	// Once a call has returned, the buffer is the program's again.
	defer giveBack(len(data))
	var count int64
	var err error
	left := -1 // what the source says has not been taken
	switch s.Op {
	case opWrite:
		r.N, err = c.conn.Write(data)
		return err
	case opRawWrite:
		r.N, err = rawOf(c.bare).Write(data)
		return err
	case opWriteOn:
		for pause := 50 * time.Microsecond; err == nil; pause = min(2*pause, 100*time.Millisecond) {
			var n int
			n, err = c.conn.Write(c.out.from(offset + r.N)[:1])
			r.N += n
			time.Sleep(pause)
		}
		return err
	case opWriteBuffers:
		head, middle := len(data)/7, len(data)/2
		v := net.Buffers{data[:head], nil, data[head:middle], data[middle:]}
		count, err = rdmanet.WriteBuffers(c.bare, &v)
		left = 0
		for _, b := range v {
			left += len(b)
		}
	case opCopyReader:
		count, err = io.Copy(c.conn, struct{ io.Reader }{bytes.NewReader(data)})
	case opCopyFile:
		f := scratchFile(data)
		defer f.Close()
		must(f.WriteAt([]byte("not to be sent"), int64(len(data))))
		count, err = io.Copy(c.conn, io.LimitReader(f, int64(len(data))))
		left = len(data) - int(must(f.Seek(0, io.SeekCurrent)))
	}
	r.N = int(count)
	switch taken := len(data) - left; {
	case left == -1 || taken == r.N:
	case s.Op == opCopyFile && err != nil && taken > r.N:
		r.Dropped = taken - r.N
	default:
		r.Wrong = fmt.Sprintf("the call counted %d bytes and took %d from its source", r.N, taken)
	}
	return err
}

// scratchFile returns a file without a name, so that a kill leaves nothing behind.
func scratchFile(content []byte) *os.File {
	f := os.NewFile(uintptr(must(unix.MemfdCreate("scratch", unix.MFD_CLOEXEC))), "scratch")
	must(f.WriteAt(content, 0))
	return f
}

// must is for failures of the tester's own files.
func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}
