package ringbuf

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestValidSizes(t *testing.T) {
	for _, s := range []Size{MinSize, 4096, MaxSize} {
		assert.True(t, s.Valid(), "%d", s)
	}
	for _, s := range []Size{0, 1, MinSize / 2, MinSize + 1, 3 << 10, 2 * MaxSize, math.MaxUint32} {
		assert.False(t, s.Valid(), "%d", s)
	}
}

func TestSpanStopsWhereTheRingWraps(t *testing.T) {
	assert.Equal(t, Span{Offset: 0, Length: 64}, MinSize.Span(64, 128))
	assert.Equal(t, Span{Offset: 60, Length: 4}, MinSize.Span(124, 140))
	assert.Equal(t, Span{Offset: 5, Length: 0}, MinSize.Span(5, 5))
	assert.Equal(t, Span{Offset: 1, Length: 2}, MinSize.Span(1<<40+1, 1<<40+3))
	assert.Equal(t, 4, cap(Span{Offset: 8, Length: 4}.In(make([]byte, MinSize))))
}

func TestMarksGrowWithTheStream(t *testing.T) {
	assert.IsIncreasing(t, []Mark{At(0), EndAt(0), At(1), EndAt(1), At(1 << 62)})
	assert.Equal(t, Pos(7), EndAt(7).Pos())
	assert.True(t, EndAt(0).Ended())
	assert.False(t, At(1).Ended())
}

func TestWriterRefusesCreditOutOfRange(t *testing.T) {
	w := NewWriter(MinSize)
	w.Advance(64)
	require.Zero(t, w.Space().Length)
	require.NoError(t, w.Credit(10))
	for _, pos := range []Pos{0, 9, 65, math.MaxUint64} {
		assert.ErrorIs(t, w.Credit(pos), ErrProtocol, "%d", pos)
		assert.Equal(t, Span{Offset: 0, Length: 10}, w.Space())
	}
	assert.NoError(t, w.Credit(64))
}

func TestReaderRefusesMarksOutOfRange(t *testing.T) {
	r := NewReader(MinSize)
	require.NoError(t, r.Arrive(At(20)))
	r.Advance(10)
	for _, m := range []Mark{At(0), At(19), EndAt(19), At(75), EndAt(75), math.MaxUint64} {
		assert.ErrorIs(t, r.Arrive(m), ErrProtocol, "%d", m)
		assert.Equal(t, Span{Offset: 10, Length: 10}, r.Data())
	}
	assert.NoError(t, r.Arrive(EndAt(74)))
}

func TestReaderIgnoresMarksAfterTheEnd(t *testing.T) {
	r := NewReader(MinSize)
	require.NoError(t, r.Arrive(EndAt(20)))
	for _, m := range []Mark{At(0), At(30), EndAt(30), math.MaxUint64} {
		assert.NoError(t, r.Arrive(m))
		assert.Equal(t, EndAt(20), r.Arrived())
	}
}
