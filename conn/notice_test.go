package conn

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/ringbuf"
)

var notices = []notice{
	{kind: noticeMove, drained: true, from: 256, to: ringbuf.At(304)},
	{kind: noticeClosed, from: 1 << 32, to: ringbuf.EndAt(1 << 32)},
}

func TestNoticesSurviveEncoding(t *testing.T) {
	for _, n := range notices {
		got, err := decodeNotice((*[noticeSize]byte)(n.encode()), 64)
		require.NoError(t, err)
		assert.Equal(t, n, got)
	}
}

func FuzzDecodeNotice(f *testing.F) {
	for _, n := range notices {
		f.Add(n.encode())
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		var b [noticeSize]byte
		copy(b[:], data)
		n, err := decodeNotice(&b, 4096)
		if err != nil {
			require.ErrorIs(t, err, ringbuf.ErrProtocol)
			return
		}
		require.LessOrEqual(t, n.from, n.to.Pos())
		require.LessOrEqual(t, n.to.Pos()-n.from, ringbuf.Pos(4096))
		require.Equal(t, b[8:], n.encode()[8:])
	})
}
