package heap

import (
	"maps"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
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
	rapid.Check(t, func(t *rapid.T) {
		asked := rapid.IntRange(0, 40_000).Draw(t, "size")
		h, size, blocks := New(asked), Offset(asked/Grain*Grain), map[Offset]block{}
		owners := rapid.SampledFrom([]Owner{Program, Container})
		allocate := func(t *rapid.T, n uint64) {
			owner := owners.Draw(t, "owner")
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
		free := func(t *rapid.T, at Offset, owner Owner) {
			b, live := blocks[at]
			require.Equal(t, live && b.owner == owner, h.Free(at, owner))
			if live && b.owner == owner {
				delete(blocks, at)
			}
		}
		t.Repeat(map[string]func(*rapid.T){
			"allocate": func(t *rapid.T) { allocate(t, rapid.OneOf(rapid.Uint64Range(0, 9000), rapid.Uint64()).Draw(t, "n")) },
			"fill": func(t *rapid.T) {
				for range 40 {
					allocate(t, rapid.Uint64Range(513, 1023).Draw(t, "n"))
				}
			},
			"thin out": func(t *rapid.T) {
				for i, at := range slices.Sorted(maps.Keys(blocks)) {
					if i%2 == 0 {
						free(t, at, blocks[at].owner)
					}
				}
			},
			"free twice": func(t *rapid.T) {
				at := rapid.SampledFrom(append(slices.Sorted(maps.Keys(blocks)), 0)).Draw(t, "block")
				free(t, at, owners.Draw(t, "owner"))
				free(t, at, owners.Draw(t, "owner"))
			},
			"free anything": func(t *rapid.T) { free(t, Offset(rapid.Uint64().Draw(t, "at")), Program) },
			"": func(t *rapid.T) {
				var extents []Offset
				var unused Offset
				for _, start := range slices.Sorted(maps.Keys(h.starting)) {
					extents, unused = append(extents, h.starting[start].size), unused+h.starting[start].size
				}
				require.Equal(t, gaps(size, blocks), extents, "free blocks are merged")
				require.EqualValues(t, unused, h.Unused())
			},
		})
	})
}
