package object_test

import (
	"bytes"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/rdmanet/object"
)

type town struct {
	Name    object.String
	Coastal bool
	People  int64
	Twin    object.Ref[town]
	Roads   object.Slice[road]
}

type road struct {
	To     object.Ref[town]
	Length float32
}

type atlas struct {
	arena *object.Arena
	towns *object.View[town]
	roads *object.View[road]
}

func atlasOf(a *object.Arena) atlas {
	return atlas{arena: a, towns: must(object.ViewOf[town](a)), roads: must(object.ViewOf[road](a))}
}

func newAtlas(capacity int) atlas { return atlasOf(must(object.NewArena(capacity))) }

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

// build makes n towns with cycles, and returns the first and what survey says of it.
func (a atlas) build(t require.TestingT, seed uint64, n int) (root object.Ref[town], want []string) {
	random, refs := rand.New(rand.NewPCG(seed, 2)), make([]object.Ref[town], n)
	var err error
	for i := range refs {
		refs[i], _, err = a.towns.New()
		require.NoError(t, err)
	}
	for i, ref := range refs {
		slice, roads, err := a.roads.NewSlice(random.IntN(4))
		require.NoError(t, err)
		for j := range roads {
			roads[j] = road{To: refs[random.IntN(n)], Length: random.Float32()}
		}
		name := fmt.Sprint(random.Uint64())[:random.IntN(12)]
		v := town{Name: must(a.arena.NewString(name)), Coastal: i%3 == 0, People: random.Int64(), Twin: refs[(i+1)%n], Roads: slice}
		*must(a.towns.At(ref)) = v
		want = append(want, fmt.Sprint(name, v.Coastal, v.People, roads))
	}
	return refs[0], want
}

// survey follows the twins until they repeat, and looks down every road.
func (a atlas) survey(root object.Ref[town]) (lines []string, err error) {
	for seen := map[object.Ref[town]]bool{}; !root.IsNil() && !seen[root]; {
		seen[root] = true
		v, err := a.towns.At(root)
		if err != nil {
			return nil, err
		}
		name, err := a.arena.Bytes(v.Name)
		if err != nil {
			return nil, err
		}
		roads, err := a.roads.Elements(v.Roads)
		for i := 0; err == nil && i < len(roads); i++ {
			_, err = a.towns.At(roads[i].To)
		}
		if err != nil {
			return nil, err
		}
		lines, root = append(lines, fmt.Sprint(string(name), v.Coastal, v.People, roads)), v.Twin
	}
	return lines, nil
}

func TestRandomArenasArriveWhole(t *testing.T) {
	collectConstantly(t)
	eachSeed(t, func(t *testing.T, random *rand.Rand) {
		wire := &tape{piece: []int{0, 1, 100}[random.IntN(3)]}
		s, r := object.NewArenaSender[town](wire), object.NewArenaReceiver[town](wire)
		from, into := newAtlas(32<<10), newAtlas(32<<10)
		for range 1 + random.IntN(3) {
			seed := random.Uint64()
			from.arena.Reset()
			root, want := from.build(t, seed, 1+int(seed%100))
			require.NoError(t, s.Send(from.arena, root))
			require.Equal(t, want, must(into.survey(must(r.Receive(into.arena)))))

			opened, root, err := object.Open[town](slices.Clone(must(object.Seal(from.arena, root))))
			require.NoError(t, err)
			require.Equal(t, want, must(atlasOf(opened).survey(root)))
		}
		_, err := r.Receive(into.arena)
		require.Equal(t, io.EOF, err)
	})
}

func TestEveryAccessIsChecked(t *testing.T) {
	a := newAtlas(1 << 10)
	root, _ := a.build(t, 1, 1)
	slice, _, err := a.roads.NewSlice(3)
	require.NoError(t, err)
	for at := range uint32(300) {
		for _, length := range []uint32{1, 3, 4, 1 << 29, 1<<29 + 3, 1<<32 - 1} {
			words := [2]uint32{at - 100, length}
			forged := unsafe.Pointer(&words)
			_, err := a.towns.At(*(*object.Ref[town])(forged))
			assert.Equal(t, *(*object.Ref[town])(forged) == root, err == nil)
			_, err = a.roads.Elements(*(*object.Slice[road])(forged))
			if s := *(*object.Slice[road])(forged); s != must(a.towns.At(root)).Roads {
				assert.Equal(t, s == slice, err == nil)
			}
		}
	}
	_, err = a.roads.At(object.Ref[road](root))
	assert.ErrorIs(t, err, object.ErrBadReference)
	*(*byte)(unsafe.Pointer(&must(a.towns.At(root)).Coastal)) = 2
	_, err = a.towns.At(root)
	assert.ErrorIs(t, err, object.ErrBadReference)
	a.arena.Reset()
	_, err = a.roads.Elements(slice)
	assert.ErrorIs(t, err, object.ErrBadReference)
	_, err = object.Seal(a.arena, root)
	assert.ErrorIs(t, err, object.ErrBadReference)
}

func TestAFullArenaLosesNothing(t *testing.T) {
	a := newAtlas(512)
	root, want := a.build(t, 1, 3)
	for _, n := range []int{-1, 100, 1 << 29, 1<<31 - 1} {
		_, _, err := a.roads.NewSlice(n)
		assert.ErrorIs(t, err, object.ErrTooLarge)
	}
	_, err := object.Seal(a.arena, root)
	assert.ErrorIs(t, err, object.ErrTooLarge)

	var wire tape
	require.NoError(t, object.NewArenaSender[town](&wire).Send(a.arena, root))
	r, into := object.NewArenaReceiver[town](&wire), newAtlas(a.arena.Len())
	_, err = r.Receive(must(object.NewArena(a.arena.Len() - 8)))
	assert.ErrorIs(t, err, object.ErrTooLarge)
	assert.Equal(t, a.arena.Len(), must(r.NextLen()))
	assert.Equal(t, want, must(into.survey(must(r.Receive(into.arena)))))
}

func TestWhatArenasRefuse(t *testing.T) {
	type inner struct{ Name string }
	type outer struct{ Parts object.Slice[[2]inner] }
	a := must(object.NewArena(64))
	_, err := object.ViewOf[outer](a)
	assert.ErrorIs(t, err, object.ErrUnsupported)
	assert.ErrorContains(t, err, "outer.Parts[].Name is a string")
	_, err = object.ViewOf[struct{ _ *int }](a)
	assert.ErrorIs(t, err, object.ErrUnsupported)
	_, err = object.ViewOf[int](new(object.Arena))
	assert.ErrorContains(t, err, "NewArena")
	_, err = object.NewArena(8)
	assert.Error(t, err)
	_, err = object.ArenaIn(make([]byte, 64)[1:])
	assert.ErrorContains(t, err, "multiple of 8")
}

func TestArenasOfAnotherType(t *testing.T) {
	type (
		leaf32 struct{ X int32 }
		leaf64 struct{ X int64 }
		old    struct{ Leaf object.Ref[leaf32] }
		now    struct{ Leaf object.Ref[leaf64] }
	)
	var wire tape
	a := must(object.NewArena(1 << 10))
	require.NoError(t, object.NewArenaSender[old](&wire).Send(a, object.Ref[old]{}))
	_, err := object.NewArenaReceiver[now](&wire).Receive(a)
	assert.ErrorContains(t, err, "now.Leaf.X")
	_, _, err = object.Open[now](must(object.Seal(a, object.Ref[old]{})))
	assert.ErrorIs(t, err, object.ErrMismatch)
	_, err = object.NewArenaReceiver[now](tapeOf(encode(t, 1))).Receive(a)
	assert.ErrorIs(t, err, object.ErrMismatch)
}

func TestArenaPaddingLeaksNothing(t *testing.T) {
	a := must(object.ArenaIn(bytes.Repeat([]byte{0xee}, 4<<10)))
	view := must(object.ViewOf[padded](a))
	_, values, err := view.NewSlice(5)
	require.NoError(t, err)
	soil(values)
	want := slices.Clone(values)
	must(a.NewString("odd"))
	root, _, err := view.New()
	require.NoError(t, err)
	assert.NotContains(t, string(must(object.Seal(a, root))), "\xee\xee")
	assert.True(t, slices.Equal(want, values))
}

func arenaSamples(t testing.TB, seed uint64) (stream, sealed []byte) {
	var wire tape
	a := newAtlas(4 << 10)
	root, _ := a.build(t, seed, 4)
	require.NoError(t, object.NewArenaSender[town](&wire).Send(a.arena, root))
	return wire.Bytes(), must(object.Seal(a.arena, root))
}

func TestEveryCutOfAnArenaIsAnError(t *testing.T) {
	stream, sealed := arenaSamples(t, 1)
	for n := range len(sealed) {
		_, _, err := object.Open[town](sealed[:n])
		require.ErrorIs(t, err, object.ErrCorrupt)
		_, err = object.NewArenaReceiver[town](tapeOf(stream[:n])).Receive(newAtlas(4 << 10).arena)
		require.Contains(t, []error{io.EOF, io.ErrUnexpectedEOF}, err)
	}
}

func FuzzArena(f *testing.F) {
	for seed := range uint64(4) {
		stream, sealed := arenaSamples(f, seed)
		f.Add(stream)
		f.Add(sealed)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		// What can be read is the same after it has been passed on.
		passOn := func(a atlas, root object.Ref[town]) {
			var wire tape
			if object.NewArenaSender[town](&wire).Send(a.arena, root) != nil {
				_, err := a.survey(root)
				require.ErrorIs(t, err, object.ErrBadReference)
				return
			}
			into := newAtlas(a.arena.Len())
			require.Equal(t, root, must(object.NewArenaReceiver[town](&wire).Receive(into.arena)))
			got, err := into.survey(root)
			want, wantErr := a.survey(root)
			require.Equal(t, wantErr, err)
			require.Equal(t, want, got)
		}
		into, r := newAtlas(4<<10), object.NewArenaReceiver[town](tapeOf(b))
		for root, err := r.Receive(into.arena); err == nil; root, err = r.Receive(into.arena) {
			passOn(into, root)
		}
		if a, root, err := object.Open[town](append(make([]byte, 0, len(b)+16), b...)); err == nil {
			passOn(atlasOf(a), root)
		}
	})
}
