package object

import (
	"net"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/fabric"
)

const (
	bufferSize = 32 << 10
	// bulkSize is the least that goes between a value and the connection directly.
	bulkSize = 8 << 10
)

// output fills a connection's ring, or if it has none a buffer.
type output struct {
	conn net.Conn
	tap  *conn.Tap
	own  []byte

	buf  []byte
	n    int
	lent bool  // buf is the ring's
	sent int64 // before buf

	// run is the marker in buf that can take in one more new reference, if
	// it is not zero. The ring is never read, so it is kept here as well.
	run   byte
	runAt int

	err error // of the connection
}

func (o *output) written() int64 { return o.sent + int64(o.n) }

func (o *output) check(err error) {
	if err != nil {
		o.err = err
		fail(err)
	}
}

// flush sends what buf holds, and gives buf up.
func (o *output) flush() {
	data, lent := o.buf[:o.n], o.lent
	o.sent += int64(o.n)
	o.buf, o.n, o.lent, o.run = nil, 0, false, 0
	switch {
	case lent:
		o.tap.Commit(len(data))
	case len(data) > 0:
		_, err := o.conn.Write(data)
		o.check(err)
	}
}

// drop gives buf up unsent.
func (o *output) drop() {
	o.n = 0
	o.flush()
}

// renew makes room for at least one byte.
func (o *output) renew() {
	o.flush()
	if o.tap != nil {
		space, err := o.tap.Reserve()
		if o.check(err); space != nil {
			o.buf, o.lent = space, true
			return
		}
		o.tap = nil
	}
	if o.own == nil {
		o.own = make([]byte, bufferSize)
	}
	o.buf = o.own
}

func (o *output) bytes(p []byte) {
	if len(p) <= len(o.buf)-o.n {
		o.n += copy(o.buf[o.n:], p)
	} else {
		o.spill(p)
	}
}

func (o *output) spill(p []byte) {
	for len(p) > 0 {
		if len(p) >= bulkSize {
			o.flush()
			o.sent += int64(len(p))
			_, err := o.conn.Write(p)
			o.check(err)
			return
		}
		if o.n == len(o.buf) {
			o.renew()
		}
		n := fabric.Copy(o.buf[o.n:], p)
		o.n, p = o.n+n, p[n:]
	}
}

func (o *output) byte(b byte) {
	if o.n == len(o.buf) {
		o.renew()
	}
	o.buf[o.n] = b
	o.n++
}

func (o *output) number(v uint64) {
	for ; v >= 0x80; v >>= 7 {
		o.byte(byte(v) | 0x80)
	}
	o.byte(byte(v))
}

// mark writes a marker that is not for a new reference.
func (o *output) mark(m byte) {
	o.run = 0
	o.byte(m)
}

// markNew counts a new reference into the open run, or starts one.
func (o *output) markNew() {
	if o.run++; o.run > markNew {
		o.buf[o.runAt] = o.run
		return
	}
	o.byte(markNew)
	o.run, o.runAt = markNew, o.n-1
}
