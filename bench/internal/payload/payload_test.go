package payload

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

const size = 64

// batch returns a stream that is longer than a cycle.
func batch() []byte {
	var stream []byte
	s := New(size)
	for range cycle + 5 {
		stream = append(stream, s.Next()...)
	}
	return append(stream, s.Last()...)
}

func TestABatchMayBeCutAnywhere(t *testing.T) {
	stream := batch()
	for _, cut := range []int{1, 7, size, size + 1, len(stream)} {
		s, left := New(size), len(stream)
		for piece := range slices.Chunk(stream, cut) {
			ended, err := s.Consume(piece)
			require.NoError(t, err)
			left -= len(piece)
			require.Equal(t, left == 0, ended)
		}
		assert.EqualValues(t, cycle+6, s.Count())
	}
}

func TestDamageShows(t *testing.T) {
	flip := func(at int) []byte {
		stream := batch()
		stream[at] ^= 1
		return stream
	}
	for name, stream := range map[string][]byte{
		"first byte":      flip(3 * size),
		"last byte":       flip(4*size - 1),
		"compared middle": flip(cycle*size + 20),
		"lost message":    slices.Delete(batch(), size, 2*size),
		"lost byte":       slices.Delete(batch(), 100, 101),
	} {
		_, err := New(size).Consume(stream)
		assert.ErrorIs(t, err, ErrCorrupt, name)
	}
}

func TestCheckEcho(t *testing.T) {
	s := New(size)
	first := s.Next()
	answer := slices.Clone(first)
	assert.NoError(t, s.CheckEcho(first, answer))
	assert.ErrorIs(t, s.CheckEcho(first, nil), ErrCorrupt)
	answer[20] ^= 1
	assert.ErrorIs(t, s.CheckEcho(first, answer), ErrCorrupt)

	stale := slices.Clone(s.Next())
	assert.ErrorIs(t, s.CheckEcho(s.Next(), stale), ErrCorrupt)
}
