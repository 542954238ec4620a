package values

import (
	"math"
	"math/rand/v2"
	"strconv"

	"github.com/go-rdma/rdma/bench/internal/schema"
)

func seeded() *rand.Rand { return rand.New(rand.NewPCG(1, 2)) }

func many[T any](n int, next func(*rand.Rand) T) []T {
	all, random := make([]T, n), seeded()
	for i := range all {
		all[i] = next(random)
	}
	return all
}

func shuffle[T any](wanted bool, all []T) []T {
	if wanted {
		seeded().Shuffle(len(all), func(i, j int) { all[i], all[j] = all[j], all[i] })
	}
	return all
}

func sumFloats(all []float64) (s Sum) {
	for ; len(all) >= 4; all = all[4:] {
		s += Sum(math.Float64bits(all[0]) + math.Float64bits(all[1]) + math.Float64bits(all[2]) + math.Float64bits(all[3]))
	}
	for _, f := range all {
		s += Sum(math.Float64bits(f))
	}
	return s
}

// Floats is a []float64.
//
//go:noinline
func Floats(n int) (Value[[]float64], Value[*schema.Floats]) {
	build := func() []float64 { return many(n, (*rand.Rand).Float64) }
	return Value[[]float64]{build, sumFloats}, Value[*schema.Floats]{
		func() *schema.Floats { return &schema.Floats{Values: build()} },
		func(m *schema.Floats) Sum { return sumFloats(m.Values) },
	}
}

// Point is a small struct.
type Point struct {
	ID   int64
	X, Y float32
}

func sumPoint(id int64, x, y float32) Sum {
	return Sum(id) + Sum(math.Float32bits(x)) + Sum(math.Float32bits(y))
}

// Points is small structs behind pointers, each allocated on its own. They lie in
// memory in their order, unless they are shuffled.
//
//go:noinline
func Points(n int, shuffled bool) (Value[[]*Point], Value[*schema.Points]) {
	return Value[[]*Point]{
			func() []*Point {
				return shuffle(shuffled, many(n, func(r *rand.Rand) *Point { return &Point{r.Int64N(1 << 20), r.Float32(), r.Float32()} }))
			},
			func(all []*Point) (s Sum) {
				for _, p := range all {
					s += sumPoint(p.ID, p.X, p.Y)
				}
				return s
			},
		}, Value[*schema.Points]{
			func() *schema.Points {
				return &schema.Points{Points: shuffle(shuffled, many(n, func(r *rand.Rand) *schema.Point {
					return &schema.Point{Id: r.Int64N(1 << 20), X: r.Float32(), Y: r.Float32()}
				}))}
			},
			func(m *schema.Points) (s Sum) {
				for _, p := range m.Points {
					s += sumPoint(p.Id, p.X, p.Y)
				}
				return s
			},
		}
}

// Pair is a word and its count.
type Pair struct {
	Word  string
	Count int64
}

// newPair has a word of about 5 to 12 letters.
func newPair(r *rand.Rand) Pair {
	return Pair{Word: strconv.FormatUint(r.Uint64()>>r.IntN(38), 36), Count: r.Int64N(1000)}
}

func sumPair(word string, count int64) Sum {
	for i := range len(word) {
		count += int64(word[i])
	}
	return Sum(count)
}

// Pairs is a slice of words with their counts.
//
//go:noinline
func Pairs(n int) (Value[[]Pair], Value[*schema.Pairs]) {
	return Value[[]Pair]{
			func() []Pair { return many(n, newPair) },
			func(all []Pair) (s Sum) {
				for _, p := range all {
					s += sumPair(p.Word, p.Count)
				}
				return s
			},
		}, Value[*schema.Pairs]{
			func() *schema.Pairs {
				return &schema.Pairs{Pairs: many(n, func(r *rand.Rand) *schema.Pair {
					p := newPair(r)
					return &schema.Pair{Word: p.Word, Count: p.Count}
				})}
			},
			func(m *schema.Pairs) (s Sum) {
				for _, p := range m.Pairs {
					s += sumPair(p.Word, p.Count)
				}
				return s
			},
		}
}

// Counts is a map from words to their counts.
//
//go:noinline
func Counts(n int) (Value[map[string]int64], Value[*schema.Counts]) {
	build := func() map[string]int64 {
		counts := map[string]int64{}
		for random := seeded(); len(counts) < n; {
			p := newPair(random)
			counts[p.Word] = p.Count
		}
		return counts
	}
	sum := func(counts map[string]int64) (s Sum) {
		for word, count := range counts {
			s += sumPair(word, count)
		}
		return s
	}
	return Value[map[string]int64]{build, sum}, Value[*schema.Counts]{
		func() *schema.Counts { return &schema.Counts{Counts: build()} },
		func(m *schema.Counts) Sum { return sum(m.Counts) },
	}
}
