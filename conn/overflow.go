package conn

import (
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/ringbuf"
)

// A program may write megabytes on TCP before its peer reads, and some depend on that. So a
// writer whose ring is full, and is read slowly or not at all, overflows: it ends its run and goes
// on by the lifeline, where the kernel buffers. The link stays leased. The writer goes back to it
// once the reader has said through the session that it has come to the end of that run.

// overflow ends a run of which all is confirmed, and keeps its lease.
func (s *stream) overflow() {
	w := &s.wr
	l, written := w.lease, w.ring.Written()
	s.mu.Lock()
	s.path.Writer.Overflow(uint64(written - w.start))
	l.writing, l.written = unused, written
	l.overflows++
	s.mu.Unlock()
	w.endRun()
	w.overflowed = l
	w.setOnSocket(true)
	s.releaseLeases()
}

// isWritable reports whether a run can begin on the lease. The caller holds mu.
func (l *lease) isWritable() bool {
	return l.writing == unused && l.State()&(peer.Ready|peer.Over) == peer.Ready && l.Resumes() == l.overflows
}

// findRunEnd looks at the record that has come during a run on a link. It either says where
// an overflow has ended the run, or shows that the writer has left a link that has failed.
func (s *stream) findRunEnd() {
	r := &s.rd
	s.mu.Lock()
	end, length := s.path.Reader.RunEnd()
	s.mu.Unlock()
	switch end {
	case path.Overflowed:
		r.overflows, r.end, r.watcher = true, r.start+ringbuf.Pos(length), nil
	case path.Left:
		r.lease.Fail(errPeerMoved, false)
	case path.GoesOn:
	}
}

// isOverflowing reports whether the direction's bytes take the lifeline although it has a link.
func (h *half) isOverflowing() bool {
	return h.overflowed != nil && !h.overflowed.Has(peer.Failed|peer.Stopped)
}
