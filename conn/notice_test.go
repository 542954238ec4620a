package conn

import (
	"encoding/hex"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/ringbuf"
)

// version1 is the wire format that released peers speak. It never changes.
var version1 = map[string]notice{
	"0101000100000000" + "0000000000000100" + "0000000000000130": {kind: noticeMove, drained: true, from: 256, to: ringbuf.At(304)},
	"0102010000000000" + "0000000100000000" + "0000000100000000": {kind: noticeClosed, from: 1 << 32, to: ringbuf.EndAt(1 << 32)},
}

func TestNoticesKeepTheirFormat(t *testing.T) {
	for text, n := range version1 {
		assert.Equal(t, text, hex.EncodeToString(n.encode()))
		got, err := decodeNotice((*[noticeSize]byte)(n.encode()), 64)
		require.NoError(t, err)
		assert.Equal(t, n, got)
	}
}

func FuzzDecodeNotice(f *testing.F) {
	for _, n := range version1 {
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
