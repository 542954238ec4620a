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

func TestWriterRefusesCreditOutOfRange(t *testing.T) {
	w := NewWriter(MinSize, 0)
	w.Advance(64)
	require.Zero(t, w.Space().Length)
	require.NoError(t, w.Credit(10))
	for _, pos := range []Pos{0, 9, 65, math.MaxUint64} {
		assert.ErrorIs(t, w.Credit(pos), ErrProtocol, "%d", pos)
		assert.Equal(t, Span{Offset: 0, Length: 10}, w.Space())
	}
	assert.NoError(t, w.Credit(64))
}

func TestReaderRefusesPositionsPastItsCredit(t *testing.T) {
	r := NewReader(MinSize, 0)
	require.NoError(t, r.Arrive(20))
	r.Advance(10)
	for _, pos := range []Pos{75, math.MaxUint64} {
		assert.ErrorIs(t, r.Arrive(pos), ErrProtocol, "%d", pos)
		assert.Equal(t, Span{Offset: 10, Length: 10}, r.Data())
	}
	assert.NoError(t, r.Arrive(74))
}

func TestLaterStreamSeesNothingOfAnEarlierOne(t *testing.T) {
	r := NewReader(MinSize, 100)
	for _, late := range []Pos{0, 99, 100} {
		require.NoError(t, r.Arrive(late))
		assert.Zero(t, r.Data().Length)
	}
	require.NoError(t, r.Arrive(101))
	assert.Equal(t, Span{Offset: 36, Length: 1}, r.Data())
}

func TestLaterStreamOverwritesNothingWithoutCredit(t *testing.T) {
	w := NewWriter(MinSize, 100)
	assert.Zero(t, w.Space().Length)
	require.NoError(t, w.Credit(40))
	assert.Equal(t, Span{Offset: 36, Length: 4}, w.Space())
}
