package conn

import (
	"errors"
	"fmt"
	"io"
	"net"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/ringbuf"
)

var errNoEndMarker = errors.New("the peer went away without ending its stream")

// watch waits for the peer to leave the rings, and settles what the reader gets
// from then on.
func (s *stream) watch() {
	var buf [noticeSize]byte
	_, err := io.ReadFull(s.lifeline, buf[:])
	var n notice
	if err == nil {
		n, err = decodeNotice(&buf, s.size)
	}
	if err == nil && n.kind == noticeMove {
		s.follow(n)
		return
	}

	// The peer is gone, or this side has closed the lifeline.
	exited := errors.Is(err, io.EOF) && s.phase.Load() == onRings && s.cause.Load() == nil
	if err == nil || errors.Is(err, io.EOF) || errors.Is(err, net.ErrClosed) {
		err = errNoEndMarker
	}
	s.reset(unwrapOp(err))
	s.link.Stop()
	mark := s.link.Mark(fabric.Reading)
	// On a direct link an exit loses nothing, so it ends the stream as on TCP.
	if exited && s.traits.Direct || n.kind == noticeClosed && n.to.Pos() == mark.Pos() {
		mark = ringbuf.EndAt(mark.Pos())
	}
	s.rd.final = mark
	s.rd.raise(offRing)
}

// follow takes in the bytes that the peer sends again after its notice. They all
// had credit, so they fit into the ring whether or not the application reads,
// and the peer's move never waits for it.
func (s *stream) follow(n notice) {
	s.startMove(peerMoved(n.drained), 0)
	s.link.Stop()
	r := &s.rd
	var err error
	if r.final, err = s.readReplay(n, s.link.Mark(fabric.Reading)); err != nil {
		s.reset(unwrapOp(err))
	} else {
		r.continues = true
		r.handOver()
		if r.has(shut) {
			_ = s.lifeline.CloseRead()
		}
		s.moved(n)
	}
	r.raise(offRing)
}

// readReplay drops what the ring already has, puts the rest behind it, and
// returns how far the ring is now filled.
func (s *stream) readReplay(n notice, have ringbuf.Mark) (ringbuf.Mark, error) {
	pos, to := have.Pos(), n.to.Pos()
	if n.from > pos || to < pos {
		return have, fmt.Errorf("%w: it resumes with bytes %d to %d after %d", ringbuf.ErrProtocol, n.from, to, pos)
	}
	if _, err := io.CopyN(io.Discard, s.lifeline, int64(pos-n.from)); err != nil {
		return have, err
	}
	for pos < to {
		got, err := s.lifeline.Read(s.size.Span(pos, to).In(s.rd.memory))
		pos += ringbuf.Pos(got)
		if err != nil {
			return max(have, ringbuf.At(pos)), err
		}
	}
	return max(have, n.to), nil
}
