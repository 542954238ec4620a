package conn

import (
	"io"
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
)

// Asking whether a call is in a synctest bubble reads the clock, which would add a tenth to
// a round trip on shared memory. So calls that only copy, to or from a ring, do not ask.

// onlyCopies reports whether a read would do no more. The caller has the turn.
func (r *reader) onlyCopies() bool {
	return r.lease != nil && r.load() == 0 && r.lease.Direct() &&
		(r.ring.Data().Length > 0 || r.lease.arrived() > r.ring.Arrived())
}

// onlyCopies is that for a write of n bytes.
func (w *writer) onlyCopies(n int) bool {
	return w.lease != nil && w.load() == 0 && w.lease.Direct() && !w.unsafe && !w.owes && !w.needsTrim(n) && w.ring.Space().Length >= n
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

// setDeadline turns a bubble's time into a real one that is as far away, as package net does.
func setDeadline(h *half, t time.Time) error {
	if t.IsZero() || !bubble.Inside() {
		return h.setDeadline(t)
	}
	left := time.Until(t)
	return errOutside(func() error { return h.setDeadline(time.Now().Add(left)) })
}

// copyInBubble keeps the calls of the program's reader or writer in the bubble.
func copyInBubble(w io.Writer, r io.Reader) (int64, error) {
	return io.Copy(struct{ io.Writer }{w}, struct{ io.Reader }{r})
}
