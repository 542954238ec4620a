package iocopy

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"math"
	"strings"
	"syscall"
)

// Receiver is the reading side of a stream.
type Receiver interface {
	Source
	io.Reader
	// Lend waits for bytes in the ring, writes some to w, and consumes as many
	// as w took. It returns [ErrNoRing] if the next bytes come only by Read.
	Lend(w io.Writer) (int, error)
}

// ErrNoRing is how a [Receiver] says that it has nothing to lend.
var ErrNoRing = errors.New("the stream is not on a ring")

// WriteTo copies src to w until io.EOF. ours is set if w is another stream, which
// may see the ring.
func WriteTo(w io.Writer, src Receiver, ours Sink) (total int64, err error) {
	k, raw := classify(w)
	if k == direct && isStandard(w) {
		return writeDirect(w, raw, src)
	}
	buf := getBuffer()
	defer buffers.Put(buf)
	if ours == nil && !isMemory(w) && (k == other || !isStandard(w)) {
		// As on TCP, a ReadFrom of w is used.
		return io.CopyBuffer(w, onlyReader{src}, buf[:pieceSize])
	}
	limit := int64(math.MaxInt64)
	splicer := splicer{from: src, to: ours, limit: &limit}
	defer splicer.close()
	if s, ok := w.(socketConn); ok && k == stream {
		splicer.to = socket{s}
	} else if f, ok := w.(fileConn); ok && k != other && !appends(raw) {
		splicer.to = fileSink{f}
	}
	for err == nil {
		n, done := 0, false
		if n, done, err = splicer.step(total); !done {
			n, err = lendOrRead(w, src, buf[:pieceSize])
		}
		total += int64(n)
	}
	return total, ignoreEOF(err)
}

func lendOrRead(w io.Writer, src Receiver, buf []byte) (n int, err error) {
	if n, err = src.Lend(w); errors.Is(err, ErrNoRing) {
		if n, err = src.Read(buf); n > 0 {
			n, err = w.Write(buf[:n])
		}
	}
	return n, err
}

// onlyReader hides all but Read from a program's writer. If that hands it on to another
// stream, as net/http's ResponseWriter does, [ReadFrom] can still splice.
type onlyReader struct{ src Receiver }

func (r onlyReader) Read(p []byte) (int, error) { return r.src.Read(p) }

func isMemory(w io.Writer) bool {
	switch w.(type) {
	case *bytes.Buffer, *strings.Builder:
		return true
	}
	return w == io.Discard
}

// writeDirect copies to a file that was opened with O_DIRECT. It holds back a
// part of a block until the rest has come, or the copy ends.
func writeDirect(w io.Writer, raw syscall.RawConn, src io.Reader) (total int64, err error) {
	buf := getBuffer()
	defer buffers.Put(buf)
	for held := 0; err == nil; {
		n, readErr := src.Read(buf[held:])
		held += n
		ready := held
		if readErr == nil {
			ready -= held % blockSize
		}
		n, err = writeBlocks(w, raw, buf[:ready])
		total += int64(n)
		held = copy(buf[:], buf[ready:held])
		err = cmp.Or(err, readErr)
	}
	return total, ignoreEOF(err)
}

// writeBlocks writes p, through the page cache if the file refuses its length or
// its offset.
func writeBlocks(w io.Writer, raw syscall.RawConn, p []byte) (int, error) {
	if len(p) == 0 {
		return 0, nil
	}
	n, err := w.Write(p)
	if !errors.Is(err, syscall.EINVAL) || setDirect(raw, false) != nil {
		return n, err
	}
	rest, err := w.Write(p[n:])
	return n + rest, cmp.Or(err, setDirect(raw, true))
}
