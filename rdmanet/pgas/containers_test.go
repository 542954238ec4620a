package pgas_test

import (
	"bytes"
	"context"
	"fmt"
	"iter"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"unsafe"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/rdmanet/pgas"
)

func collect[T any](all iter.Seq[T], failure func() error) []T {
	return must(append([]T{}, slices.Collect(all)...), failure())
}

func word(random *rand.Rand) string {
	return strings.Repeat(fmt.Sprint(random.IntN(1000)), random.IntN(1<<random.IntN(12)))
}

func dequeMatchesAModel[T comparable](m member, next func(*rand.Rand) T) {
	d := must(pgas.NewDeque[T](m.ctx, m.Group, m.next(1)))
	random, model := rand.New(rand.NewPCG(uint64(m.Rank()), 2)), []T{}
	for range scaled(600) {
		v, i := next(random), random.IntN(len(model)+1)
		switch op := random.IntN(9); {
		case op == 0:
			check(d.PushFront(m.ctx, v))
			model = slices.Insert(model, 0, v)
		case op == 1:
			check(d.PushBack(m.ctx, v))
			model = append(model, v)
		case op <= 4:
			check(d.Insert(m.ctx, i, v))
			model = slices.Insert(model, i, v)
		case i == len(model):
			assert.ErrorIs(m, errOf(d.At(m.ctx, i)), pgas.ErrOutOfRange)
			assert.ErrorIs(m, d.Insert(m.ctx, i+1, v), pgas.ErrOutOfRange)
			assert.ErrorIs(m, d.Set(m.ctx, -1, v), pgas.ErrOutOfRange)
		case op == 5:
			assert.Equal(m, model[i], must(d.Delete(m.ctx, i)))
			model = slices.Delete(model, i, i+1)
		case op == 6:
			check(d.Set(m.ctx, i, v))
			model[i] = v
		case op == 7:
			assert.Equal(m, maybe[T]{model[0], true}, got(d.PopFront(m.ctx)))
			model = model[1:]
		default:
			assert.Equal(m, model[i], must(d.At(m.ctx, i)))
			assert.Equal(m, slices.Index(model, model[i]), must(d.Index(m.ctx, model[i])))
			assert.Equal(m, slices.Index(model, v), must(d.Index(m.ctx, v)))
		}
	}
	assert.Equal(m, model, collect(d.All(m.ctx)))
	check(d.Clear(m.ctx))
	assert.Equal(m, maybe[T]{}, got(d.PopBack(m.ctx)))
	check(d.Destroy(m.ctx))
}

type reading struct {
	Rank  pgas.Rank
	Count int64
}

func testVectorAndDeque(m member) {
	dequeMatchesAModel(m, word)
	dequeMatchesAModel(m, func(r *rand.Rand) reading { return reading{pgas.Rank(r.IntN(9)), r.Int64N(99)} })

	v, destroy := shared(m, func() (*pgas.Vector[reading], error) { return pgas.NewVector[reading](m.ctx, m.Group, 3) }, pgas.OpenVector)
	defer destroy()
	each := scaled(1000)
	for i := range each {
		check(v.PushBack(m.ctx, reading{m.Rank(), int64(i)}))
	}
	m.barrier()
	var next [ranks]int64
	for _, r := range collect(v.All(m.ctx)) {
		assert.Equal(m, next[r.Rank], r.Count)
		next[r.Rank]++
	}
	assert.Equal(m, slices.Repeat([]int64{int64(each)}, ranks), next[:])
	assert.Equal(m, ranks*each, must(v.Len(m.ctx)))
}

func listMatchesAModel(m member) {
	l := must(pgas.NewList[string](m.ctx, m.Group, m.next(1)))
	random, values := rand.New(rand.NewPCG(uint64(m.Rank()), 3)), map[pgas.Element]string{}
	var order []pgas.Element
	for range scaled(400) {
		v, i, rank := word(random), random.IntN(max(1, len(order))), pgas.Rank(random.IntN(ranks))
		add := func(at int, e pgas.Element) {
			assert.Equal(m, rank, e.Rank())
			order, values[e] = slices.Insert(order, at, e), v
		}
		switch op := random.IntN(8); {
		case op == 0 || len(order) == 0:
			add(0, must(l.PushFront(m.ctx, v, rank)))
		case op == 1:
			add(len(order), must(l.PushBack(m.ctx, v, rank)))
		case op == 2:
			add(i, must(l.InsertBefore(m.ctx, v, order[i], rank)))
		case op == 3:
			add(i+1, must(l.InsertAfter(m.ctx, v, order[i], rank)))
		case op == 4:
			e := order[i]
			assert.Equal(m, values[e], must(l.Delete(m.ctx, e)))
			order = slices.Delete(order, i, i+1)
			for _, err := range []error{errOf(l.Delete(m.ctx, e)), errOf(l.At(m.ctx, e)), l.Set(m.ctx, e, v), errOf(l.InsertAfter(m.ctx, v, e, rank))} {
				assert.ErrorIs(m, err, pgas.ErrNoElement)
			}
		case op == 5:
			assert.Equal(m, maybe[string]{values[order[len(order)-1]], true}, got(l.PopBack(m.ctx)))
			order = order[:len(order)-1]
		case op == 6:
			check(l.Set(m.ctx, order[i], v))
			values[order[i]] = v
			assert.Equal(m, order[slices.IndexFunc(order, func(e pgas.Element) bool { return values[e] == v })], must(l.Find(m.ctx, v)))
		default:
			ring := slices.Concat([]pgas.Element{0}, order, []pgas.Element{0})
			assert.Equal(m, values[order[i]], must(l.At(m.ctx, order[i])))
			assert.Equal(m, ring[i], must(l.Prev(m.ctx, order[i])))
			assert.Equal(m, ring[i+2], must(l.Next(m.ctx, order[i])))
		}
	}
	all, failure := l.All(m.ctx)
	for e, v := range all {
		assert.Equal(m, order[0], e)
		assert.Equal(m, values[e], v)
		order = order[1:]
	}
	assert.Empty(m, must(order, failure()))
	assert.Zero(m, must(l.Find(m.ctx, "absent")))
	check(l.Destroy(m.ctx))
}

func testList(m member) {
	listMatchesAModel(m)
	l, destroy := shared(m, func() (*pgas.List[reading], error) { return pgas.NewList[reading](m.ctx, m.Group, 2) }, pgas.OpenList)
	defer destroy()
	each := scaled(800)
	for i := range each {
		must(l.PushBack(m.ctx, reading{m.Rank(), int64(i)}, m.next(i)))
	}
	m.barrier()
	// Each rank removes its own odd ones while all iterate.
	all, failure := l.All(m.ctx)
	var next int64
	for e, r := range all {
		if r.Rank != m.Rank() {
			continue
		}
		assert.Equal(m, next, r.Count)
		if next++; r.Count%2 == 1 {
			assert.Equal(m, r, must(l.Delete(m.ctx, e)))
		}
	}
	assert.EqualValues(m, each, must(next, failure()))
	m.barrier()
	assert.Equal(m, ranks*each/2, must(l.Len(m.ctx)))
	m.barrier()
	assert.True(m, got(l.PopFront(m.ctx)).OK)
}

func testMapAndSet(m member) {
	table, destroyMap := shared(m, func() (*pgas.Map[string, []byte], error) { return pgas.NewMap[string, []byte](m.ctx, m.Group) }, pgas.OpenMap)
	defer destroyMap()
	set, destroySet := shared(m, func() (*pgas.Set[[]byte], error) { return pgas.NewSet[[]byte](m.ctx, m.Group, 3, 1) }, pgas.OpenSet)
	defer destroySet()
	random, model := rand.New(rand.NewPCG(uint64(m.Rank()), 4)), map[string][]byte{}
	prefix := fmt.Sprint(m.Rank(), "\x00")
	for range scaled(1200) {
		key, value := prefix+fmt.Sprint(random.IntN(scaled(800))), append([]byte(nil), word(random)...)
		old, had := model[key]
		assert.Equal(m, maybe[[]byte]{old, had}, got(table.Load(m.ctx, key)))
		assert.Equal(m, had, must(set.Contains(m.ctx, []byte(key))))
		if random.IntN(4) == 0 {
			assert.Equal(m, maybe[[]byte]{old, had}, got(table.Delete(m.ctx, key)))
			assert.Equal(m, had, must(set.Delete(m.ctx, []byte(key))))
			delete(model, key)
		} else {
			check(table.Store(m.ctx, key, value))
			assert.Equal(m, !had, must(set.Add(m.ctx, []byte(key))))
			model[key] = value
		}
	}
	model[prefix] = payload(1, 300<<10)
	check(table.Store(m.ctx, prefix, model[prefix]))
	must(set.Add(m.ctx, []byte(prefix)))
	for range 10 {
		must(table.Update(m.ctx, "", func(old []byte, _ bool) []byte { return append(old, byte(m.Rank())) }))
	}
	m.barrier()
	assert.Less(m, m.Stats().HeapFree, int64(heapSize-scaled(8<<10)), "the map spreads over all ranks")
	entries, failure := table.All(m.ctx)
	all := must(maps.Collect(entries), failure())
	assert.Len(m, all, must(table.Len(m.ctx)))
	assert.Len(m, collect(set.All(m.ctx)), len(all)-1)
	assert.Equal(m, 10, bytes.Count(all[""], []byte{byte(m.Rank())}))
	maps.DeleteFunc(all, func(key string, _ []byte) bool { return !strings.HasPrefix(key, prefix) })
	assert.True(m, maps.EqualFunc(model, all, bytes.Equal))
	m.barrier()
	check(table.Clear(m.ctx))
	assert.Zero(m, must(table.Len(m.ctx)))
}

// One rank rewrites, grows and thins the table out while the others read it.
func testLookupsDuringChanges(m member) {
	const stable, done = 50, -1
	table, destroy := shared(m, func() (*pgas.Map[int, []byte], error) { return pgas.NewMap[int, []byte](m.ctx, m.Group, 0) }, pgas.OpenMap)
	defer destroy()
	value := func(key, round int) []byte { return bytes.Repeat([]byte{byte(key), byte(round)}, 300+round/2%2*300) }
	for key := 0; m.Rank() == 0 && key < stable; key++ {
		check(table.Store(m.ctx, key, value(key, 0)))
	}
	if m.barrier(); m.Rank() == 0 {
		for i := range scaled(40_000) {
			check(table.Store(m.ctx, i%stable, value(i%stable, i/stable)))
			check(table.Store(m.ctx, stable+i, nil))
			got(table.Delete(m.ctx, stable+i/2))
		}
		check(table.Store(m.ctx, done, nil))
	}
	for m.Rank() != 0 && !got(table.Load(m.ctx, done)).OK {
		for key := range stable {
			v := got(table.Load(m.ctx, key)).Value
			assert.True(m, len(v) >= 2 && bytes.Equal(value(key, int(v[1])), v), "key %d is missing or torn", key)
		}
		if m.Rank() == 1 {
			entries, failure := table.All(m.ctx)
			var seen [stable]int
			for key := range entries {
				if key >= 0 && key < stable {
					seen[key]++
				}
			}
			assert.Equal(m, slices.Repeat([]int{1}, stable), must(seen[:], failure()))
		}
	}
}

func testContainerMistakes(m member) {
	table := must(pgas.NewMap[reading, string](m.ctx, m.Group, m.next(1)))
	key := reading{1, 2}
	check(table.Store(m.ctx, key, "found"))
	if unsafe.Offsetof(key.Count) > 4 {
		(*[8]byte)(unsafe.Pointer(&key))[5] = 0xee // padding
	}
	for range 2 {
		assert.Equal(m, "found", got(table.Load(m.ctx, key)).Value)
	}

	assert.ErrorIs(m, errOf(pgas.OpenMap[reading, int](m.ctx, m.Group, table.ID())), pgas.ErrType)
	assert.ErrorIs(m, errOf(pgas.OpenDeque[reading](m.ctx, m.Group, table.ID())), pgas.ErrType)
	assert.ErrorContains(m, errOf(pgas.NewVector[struct{ Names [2]string }](m.ctx, m.Group, 0)), ".Names[] is a string")
	assert.ErrorIs(m, errOf(pgas.NewSet[*int](m.ctx, m.Group)), pgas.ErrType)
	assert.ErrorIs(m, errOf(pgas.NewSet[int](m.ctx, m.Group, 0, ranks)), pgas.ErrUnknownRank)
	assert.ErrorIs(m, errOf(pgas.NewSet[int](m.ctx, m.Group, 1, 1)), pgas.ErrOutOfRange)
	assert.ErrorIs(m, errOf(pgas.OpenSet[int](m.ctx, m.Group, 0)), pgas.ErrNoContainer)
	assert.ErrorIs(m, table.Store(m.ctx, key, string(make([]byte, pgas.MaxElementSize))), pgas.ErrOutOfRange)

	ended, cancel := context.WithCancel(m.ctx)
	cancel()
	assert.ErrorIs(m, table.Store(ended, key, "lost"), context.Canceled)
	assert.Equal(m, "found", got(table.Load(m.ctx, key)).Value)

	check(table.Destroy(m.ctx))
	_, _, err := table.Load(m.ctx, key)
	assert.ErrorIs(m, err, pgas.ErrNoContainer)
	assert.ErrorIs(m, table.Destroy(m.ctx), pgas.ErrNoContainer)
	entries, failure := table.All(m.ctx)
	assert.Empty(m, maps.Collect(entries))
	assert.ErrorIs(m, failure(), pgas.ErrNoContainer)
}
