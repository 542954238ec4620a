package iocopy

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"strings"
	"syscall"
)

// Receiver is the reading side of a stream.
type Receiver interface {
	io.Reader
	// Lend waits for bytes in the ring, writes some to w, and consumes as many
	// as w took. It returns [ErrNoRing] if the next bytes come only by Read.
	Lend(w io.Writer) (int, error)
}

// ErrNoRing is how a [Receiver] says that it has nothing to lend.
var ErrNoRing = errors.New("the stream is not on a ring")

// WriteTo copies src to w until io.EOF. trusted says that w may see the ring,
// whatever its type.
func WriteTo(w io.Writer, src Receiver, trusted bool) (total int64, err error) {
	k, raw := classify(w)
	if k == direct && isStandard(w) {
		return writeDirect(w, raw, src)
	}
	buf := getBuffer()
	defer buffers.Put(buf)
	if !trusted && !isMemory(w) && (k == other || !isStandard(w)) {
		// The wrapper hides any WriteTo of src. As on TCP, a ReadFrom of w is used.
		return io.CopyBuffer(w, struct{ io.Reader }{src}, buf[:pieceSize])
	}
	for err == nil {
		var n int
		if n, err = src.Lend(w); errors.Is(err, ErrNoRing) {
			if n, err = src.Read(buf[:pieceSize]); n > 0 {
				n, err = w.Write(buf[:n])
			}
		}
		total += int64(n)
	}
	return total, ignoreEOF(err)
}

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
