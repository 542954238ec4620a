package heap

import (
	"maps"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

type block struct {
	size  Offset
	owner Owner
}

// gaps returns the lengths of the free stretches between blocks.
func gaps(size Offset, blocks map[Offset]block) (all []Offset) {
	var end Offset
	for _, at := range append(slices.Sorted(maps.Keys(blocks)), size) {
		if at > end {
			all = append(all, at-end)
		}
		end = at + blocks[at].size
	}
	return all
}

func TestHeapMatchesAModel(t *testing.T) {
	for seed := range 100 {
		t.Run(strconv.Itoa(seed), func(t *testing.T) { matchModel(t, rand.New(rand.NewPCG(uint64(seed), 0))) })
	}
}

func matchModel(t *testing.T, random *rand.Rand) {
	asked := random.IntN(40_001) >> max(0, random.IntN(48)-32)
	h, size, blocks := New(asked), Offset(asked/Grain*Grain), map[Offset]block{}
	anyOwner := func() Owner { return []Owner{Program, Container}[random.IntN(2)] }
	// Numbers of every magnitude, and those at which rounding up overflows.
	anyNumber := func() uint64 {
		n := random.Uint64() >> random.IntN(65)
		return []uint64{n, ^n}[random.IntN(2)]
	}
	allocate := func(n uint64) {
		owner := anyOwner()
		at, ok := h.Allocate(n, owner)
		require.Equal(t, slices.ContainsFunc(gaps(size, blocks), func(gap Offset) bool { return uint64(gap) >= n }), ok)
		if !ok {
			return
		}
		b := block{Offset(max(1, (n+Grain-1)/Grain) * Grain), owner}
		require.Zero(t, at%Grain)
		require.LessOrEqual(t, at+b.size, size)
		for other, o := range blocks {
			require.True(t, at+b.size <= other || other+o.size <= at, "blocks overlap")
		}
		blocks[at] = b
	}
	free := func(at Offset, owner Owner) {
		b, live := blocks[at]
		require.Equal(t, live && b.owner == owner, h.Free(at, owner))
		if live && b.owner == owner {
			delete(blocks, at)
		}
	}
	for range 60 {
		starts := slices.Sorted(maps.Keys(blocks))
		switch random.IntN(6) {
		case 0:
			allocate(random.Uint64N(9001) >> random.IntN(8))
		case 1:
			allocate(anyNumber())
		case 2: // fill
			for range 40 {
				allocate(513 + random.Uint64N(511))
			}
		case 3: // thin out
			for i := 0; i < len(starts); i += 2 {
				free(starts[i], blocks[starts[i]].owner)
			}
		case 4: // free twice
			at := append(starts, 0)[random.IntN(len(starts)+1)]
			free(at, anyOwner())
			free(at, anyOwner())
		default:
			free(Offset(anyNumber()), Program)
		}

		var extents []Offset
		var unused Offset
		for _, start := range slices.Sorted(maps.Keys(h.starting)) {
			extents, unused = append(extents, h.starting[start].size), unused+h.starting[start].size
		}
		require.Equal(t, gaps(size, blocks), extents, "free blocks are merged")
		require.EqualValues(t, unused, h.Unused())
	}
}
