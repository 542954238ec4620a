package conn

import (
	"encoding/binary"
	"fmt"

	"github.com/go-rdma/rdma/ringbuf"
)

// notice is the one message that a side sends on the lifeline, when it leaves
// the rings:
//
//	version (1 byte), kind (1), ended (1), drained (1), zeros (4), from (8), to (8)
type notice struct {
	kind    noticeKind
	drained bool // the move was asked for
	from    ringbuf.Pos
	to      ringbuf.Mark
}

type noticeKind uint8

const (
	// The bytes between from and to follow, and then the rest of the stream,
	// bare, as on any TCP connection.
	noticeMove noticeKind = 1
	// The sender has closed, and its stream is in the ring up to its end at to.
	noticeClosed noticeKind = 2
)

const (
	noticeVersion = 1
	noticeSize    = 24
)

func (n notice) encode() []byte {
	b := make([]byte, 8, noticeSize)
	b[0], b[1] = noticeVersion, byte(n.kind)
	if n.to.Ended() {
		b[2] = 1
	}
	if n.drained {
		b[3] = 1
	}
	b = binary.BigEndian.AppendUint64(b, uint64(n.from))
	return binary.BigEndian.AppendUint64(b, uint64(n.to.Pos()))
}

func decodeNotice(b *[noticeSize]byte, ring ringbuf.Size) (notice, error) {
	from, to := ringbuf.Pos(binary.BigEndian.Uint64(b[8:])), ringbuf.Pos(binary.BigEndian.Uint64(b[16:]))
	n := notice{kind: noticeKind(b[1]), drained: b[3] != 0, from: from, to: ringbuf.At(to)}
	if b[2] != 0 {
		n.to = ringbuf.EndAt(to)
	}
	if b[0] != noticeVersion || n.kind != noticeMove && n.kind != noticeClosed {
		return notice{}, fmt.Errorf("%w: it sent % x on the TCP connection", ringbuf.ErrProtocol, b[:4])
	}
	if n.to.Pos() != to || from > to || to-from > ringbuf.Pos(ring) {
		return notice{}, fmt.Errorf("%w: bytes %d to %d do not fit its ring", ringbuf.ErrProtocol, from, to)
	}
	return n, nil
}
