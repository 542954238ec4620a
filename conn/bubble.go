package conn

import (
	"io"
	"net"
	"time"

	"github.com/go-rdma/rdma/conn/internal/iocopy"
	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/link"
)

// Asking whether a call is in a synctest bubble reads the clock, which would add a tenth to
// a round trip on shared memory. So calls that only copy, to or from a ring, do not ask.

// onlyCopies reports whether a read would do no more. The caller has the turn.
func (r *reader) onlyCopies() bool {
	return r.lease != nil && r.load() == 0 && r.link.isDirect() &&
		(r.ring.Data().Length > 0 || r.link.Position(link.Arrived) > r.ring.Arrived())
}

// onlyCopies is that for a write of n bytes.
func (w *writer) onlyCopies(n int) bool {
	return w.lease != nil && w.load() == 0 && w.link.isDirect() && !w.unsafe && !w.owes && !w.needsTrim(n) && w.ring.Space().Length >= n
}

// callOutside is apart from its callers so that they make no closure.
func callOutside(call func(*stream, []byte) (int, error), s *stream, p []byte) (n int, err error) {
	bubble.Leave(func() { n, err = call(s, p) })
	return n, err
}

func (s *stream) writeBuffersOutside(v *net.Buffers) (n int64, err error) {
	bubble.Leave(func() { n, err = s.writeBuffers(v) })
	return n, err
}

// errOutside is [bubble.Avoid] for a call that returns an error.
func errOutside(call func() error) (err error) {
	bubble.Avoid(func() { err = call() })
	return err
}

// rawOutside is that for a raw call, whose function stays in the bubble.
func rawOutside(call func(func(fd uintptr) bool) error, f func(fd uintptr) bool) (err error) {
	bubble.AvoidWith(f, func(f func(uintptr) bool) { err = call(f) })
	return err
}

// setDeadline turns a bubble's time into a real one that is as far away, as package net does.
func setDeadline(h *half, t time.Time) error {
	if isLongAgo(t) || !bubble.Inside() { // the zero time is long ago too
		return h.setDeadline(t)
	}
	left := time.Until(t)
	return errOutside(func() error { return h.setDeadline(time.Now().Add(left)) })
}

// A copy in a bubble keeps the calls of the program's reader or writer there. A file has nothing
// of the bubble's, and its copy is exact only as a whole, so that is made outside.

func (c *Conn) readFromInBubble(r io.Reader) (n int64, err error) {
	if !iocopy.ReadsFile(r) {
		return io.Copy(struct{ io.Writer }{c}, r)
	}
	bubble.Leave(func() { n, err = c.s.readFrom(r) })
	return n, c.wrap("readfrom", err)
}

func (c *Conn) writeToInBubble(w io.Writer) (n int64, err error) {
	if !iocopy.WritesFile(w) {
		return io.Copy(struct{ io.Writer }{w}, struct{ io.Reader }{c})
	}
	bubble.Leave(func() { n, err = c.s.writeTo(w) })
	return n, c.wrap("writeto", err)
}
