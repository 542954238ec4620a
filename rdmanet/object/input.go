package object

import (
	"io"
	"net"
	"slices"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/fabric"
)

// input takes bytes from a connection's ring, or if it has none through a buffer.
// Each byte is looked at once, since a peer may be able to change the ring.
type input struct {
	conn net.Conn
	tap  *conn.Tap
	own  []byte

	buf  []byte
	n    int
	lent bool  // buf is the ring's
	past int64 // bytes before buf
}

func (in *input) consumed() int64 { return in.past + int64(in.n) }
func (in *input) received() int64 { return in.past + int64(len(in.buf)) }

// rest gives the ring back, with the bytes that have not been taken.
func (in *input) rest() {
	if in.lent {
		in.tap.Discard(in.n)
	}
	if in.lent || in.n == len(in.buf) {
		in.past, in.buf, in.n, in.lent = in.consumed(), nil, 0, false
	}
}

// read reads at least one byte from the connection.
func (in *input) read(p []byte) int {
	n, err := io.ReadAtLeast(in.conn, p, 1)
	if err != nil {
		fail(err)
	}
	return n
}

// renew replaces buf, which has been used up, with at least one byte.
func (in *input) renew() {
	in.rest()
	if in.tap != nil {
		data, err := in.tap.Peek()
		if err != nil {
			fail(err)
		}
		if data != nil {
			in.buf, in.lent = data, true
			return
		}
		in.tap = nil
	}
	if in.own == nil {
		in.own = make([]byte, bufferSize)
	}
	in.buf = in.own[:in.read(in.own)]
}

// readAhead returns once total bytes of the stream have been received. Its
// memory grows only as they come.
func (in *input) readAhead(total int64) {
	if in.received() >= total {
		return
	}
	in.rest()
	kept := in.buf[in.n:]
	in.past, in.buf, in.n = in.consumed(), nil, 0
	for in.past+int64(len(kept)) < total {
		if len(kept) == cap(kept) {
			kept = slices.Grow(kept, max(len(kept), bufferSize))
		}
		kept = kept[:len(kept)+in.read(kept[len(kept):cap(kept)])]
	}
	in.buf = kept
}

func (in *input) bytes(p []byte) {
	if len(p) <= len(in.buf)-in.n {
		in.n += copy(p, in.buf[in.n:])
	} else {
		in.gather(p)
	}
}

func (in *input) gather(p []byte) {
	for len(p) > 0 {
		var n int
		switch {
		case in.n < len(in.buf):
			n = fabric.Copy(p, in.buf[in.n:])
			in.n += n
		case len(p) >= bulkSize:
			in.rest()
			n = in.read(p)
			in.past += int64(n)
		default:
			in.renew()
		}
		p = p[n:]
	}
}

func (in *input) skip(n uint64) {
	for n > 0 {
		if in.n == len(in.buf) {
			in.renew()
		}
		part := min(n, uint64(len(in.buf)-in.n))
		in.n, n = in.n+int(part), n-part
	}
}

func (in *input) byte() byte {
	if in.n == len(in.buf) {
		in.renew()
	}
	in.n++
	return in.buf[in.n-1]
}

func (in *input) number() (v uint64) {
	for shift := 0; shift < 63; shift += 7 {
		b := in.byte()
		if v |= uint64(b&0x7f) << shift; b < 0x80 {
			return v
		}
	}
	corrupt("a number is too long")
	return 0
}

// text returns the next n bytes, and allocates once they have come.
func (in *input) text(n int) string {
	if n > len(in.buf)-in.n {
		in.readAhead(in.consumed() + int64(n))
	}
	in.n += n
	return string(in.buf[in.n-n : in.n])
}
