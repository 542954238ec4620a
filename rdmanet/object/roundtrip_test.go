package object_test

import (
	"bytes"
	"math"
	"math/rand/v2"
	"runtime"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet/object"
)

func pointerTo[T any](v T) *T { return &v }

// eachSeed runs a subtest for each of 100 seeds.
func eachSeed(t *testing.T, test func(*testing.T, *rand.Rand)) {
	for seed := range 100 {
		t.Run(strconv.Itoa(seed), func(t *testing.T) { test(t, rand.New(rand.NewPCG(uint64(seed), 0))) })
	}
}

// collectConstantly keeps the garbage collector running until the test ends.
func collectConstantly(t *testing.T) {
	before, stop, stopped := debug.SetGCPercent(1), make(chan struct{}), make(chan struct{})
	go func() {
		defer close(stopped)
		for {
			select {
			case <-stop:
				return
			default:
				runtime.GC()
			}
		}
	}()
	t.Cleanup(func() {
		close(stop)
		<-stopped
		debug.SetGCPercent(before)
	})
}

func TestRandomGraphsKeepTheirSharingAndCycles(t *testing.T) {
	collectConstantly(t)
	eachSeed(t, func(t *testing.T, random *rand.Rand) {
		wire := &tape{piece: []int{0, 1, 7, 5000}[random.IntN(4)]}
		s, r := object.NewSender[*node](wire), object.NewReceiver[*node](wire)
		var want, got []*node
		for range 1 + random.IntN(3) {
			seed := random.Uint64()
			n := 1 + int(seed%uint64(scaled(150)))
			sent := newGraph(seed, n)
			require.NoError(t, s.Send(sent))
			v, err := r.Receive()
			require.NoError(t, err)
			want, got = append(want, newGraph(seed, n)), append(got, v)
			require.Empty(t, difference(sent, v))
		}
		runtime.GC()
		require.Empty(t, difference(want, got), "the sender's value changed, or an earlier result did")
	})
}

func TestTheComparisonSeesLostSharing(t *testing.T) {
	one := pointerTo(1)
	assert.Contains(t, difference([]*int{one, one}, []*int{pointerTo(1), pointerTo(1)}), "shared")
	assert.Contains(t, difference([]*int{pointerTo(1), pointerTo(1)}, []*int{one, one}), "shared")
	assert.NotEmpty(t, difference(newGraph(1, 9), newGraph(2, 9)))
}

type link struct {
	next  *link
	value int32
}

func newList(n int) (head *link) {
	links := make([]link, n)
	for i := range links {
		links[i], head = link{next: head, value: int32(i)}, &links[i]
	}
	return head
}

func TestLongListNeedsNoStack(t *testing.T) {
	defer debug.SetMaxStack(debug.SetMaxStack(1 << 20))
	n := 10_000_000
	if testnet.Race || testing.Short() {
		n /= 20
	}
	for l := roundTrip(t, newList(n)); l != nil; l = l.next {
		if n--; l.value != int32(n) {
			require.Equal(t, int32(n), l.value)
		}
	}
	assert.Zero(t, n)
}

func TestDeepNestingOfEveryKindNeedsNoStack(t *testing.T) {
	defer debug.SetMaxStack(debug.SetMaxStack(1 << 20))
	var v any
	for i := range 60_000 {
		v = []any{nested{inner: v}, []any{v}, map[string]any{"": v}}[i/20_000]
	}
	assert.Empty(t, difference(v, roundTrip(t, v)))
}

func TestFirstSightCostsNoMetadata(t *testing.T) {
	const n = 100_000
	values := make([]*int64, n)
	for i := range values {
		values[i] = pointerTo(int64(i))
	}
	assert.Less(t, len(encode(t, values)), 8*n+n/100)
}

func TestAppendLeavesNeighboursAlone(t *testing.T) {
	got := roundTrip(t, [][]int{{1}, {2}, {3}, {4}, {}, nil})
	for i := range got {
		_ = append(got[i], 99)
	}
	assert.Equal(t, [][]int{{1}, {2}, {3}, {4}, {}, nil}, got)
}

func TestNamedReferencesShareWithUnnamedOnes(t *testing.T) {
	type (
		pointer *int
		table   map[int]table
		all     struct {
			a *int
			b pointer
			c table
			d map[int]table
		}
	)
	one, m := pointerTo(1), table{}
	m[0] = m
	got := roundTrip(t, all{one, one, m, m})
	assert.Same(t, (*int)(got.b), got.a)
	got.c[0][5] = nil
	assert.Len(t, got.d, 2)
}

func TestKeysThatArePointersOrNaN(t *testing.T) {
	type all struct {
		key    *link
		byLink map[*link]int
		byNaN  map[float64]int
	}
	key := newList(100)
	got := roundTrip(t, all{key, map[*link]int{key: 7}, map[float64]int{math.NaN(): 1, -math.NaN(): 2}})
	assert.Equal(t, 7, got.byLink[got.key])
	assert.Len(t, got.byNaN, 2)
}

func TestTreeCopiesWhatIsShared(t *testing.T) {
	var wire tape
	s, r := object.NewSender[[]*link](&wire), object.NewReceiver[[]*link](&wire)
	s.Tree, s.MaxSize = true, 1<<20
	list, cycle := newList(3), new(link)
	cycle.next = cycle
	err := s.Send([]*link{cycle})
	assert.ErrorIs(t, err, object.ErrTooLarge)
	assert.ErrorContains(t, err, "cycle")

	require.NoError(t, s.Send([]*link{list, list}))
	got, err := r.Receive()
	require.NoError(t, err)
	assert.Equal(t, []*link{list, list}, got)
	assert.NotSame(t, got[0], got[1])
}

func TestTimes(t *testing.T) {
	type stamp time.Time
	now := time.Now()
	got := roundTrip(t, []time.Time{{}, now, now.UTC(), now.In(time.FixedZone("CEST", 7200)), time.Unix(-1<<40, 5).UTC()})
	assert.Equal(t, []time.Time{{}, now.Round(0), now.UTC().Round(0), now.In(time.FixedZone("CEST", 7200)).Round(0), time.Unix(-1<<40, 5).UTC()}, got)
	assert.Same(t, time.Local, time.Time(roundTrip(t, stamp(now))).Location())
}

func TestTimesThatWereEqualStayEqual(t *testing.T) {
	type all struct {
		keys  []time.Time
		index map[time.Time]int
	}
	east, west := time.Unix(5, 0).In(time.FixedZone("E", 60)), time.Unix(9, 0).In(time.FixedZone("W", -60))
	got := roundTrip(t, all{[]time.Time{east, west}, map[time.Time]int{east: 1, west: 2}})
	assert.Equal(t, []int{1, 2}, []int{got.index[got.keys[0]], got.index[got.keys[1]]})
}

// Values with little to send and much to allocate need filler.
func TestValuesThatAreMostlyNothing(t *testing.T) {
	type sparse struct {
		Used byte
		_    [4 << 10]byte
	}
	type chain *chain
	var c chain
	for range 200_000 {
		c = pointerTo(c)
	}
	assert.Empty(t, difference(c, roundTrip(t, c)))
	assert.Len(t, roundTrip(t, make([]sparse, 1000)), 1000)
	assert.Len(t, roundTrip(t, make([]struct{}, 1<<30)), 1<<30)
	assert.Equal(t, struct{}{}, roundTrip(t, struct{}{}))
}

type padded struct {
	a byte
	b int64
	c [2]struct {
		d uint16
		e uint32
	}
	_ uint32
	f byte
}

// soil fills the padding of values with 0xEE, and their fields with other bytes.
func soil(values []padded) {
	raw := unsafe.Slice((*byte)(unsafe.Pointer(&values[0])), len(values)*int(unsafe.Sizeof(padded{})))
	copy(raw, strings.Repeat("\xee", len(raw)))
	for i := range values {
		v := &values[i]
		v.a, v.b, v.c[0].d, v.c[0].e, v.c[1].d, v.c[1].e, v.f = 1, int64(i), 3, 4, 5, 6, 7
	}
}

func TestPaddingLeaksNothing(t *testing.T) {
	values := make([]padded, 100)
	soil(values)
	assert.Equal(t, -1, bytes.IndexByte(encode(t, values), 0xee))
	got := roundTrip(t, values)
	for i := range values {
		assert.True(t, values[i] == got[i]) //nolint:testifylint // Equal would look at the blank field.
	}
}

func TestSteadySendingAllocatesNothing(t *testing.T) {
	if testnet.Race {
		t.Skip("the race detector allocates")
	}
	var wire tape
	s, list := object.NewSender[*link](&wire), newList(1000)
	assert.Zero(t, testing.AllocsPerRun(20, func() {
		wire.Reset()
		_ = s.Send(list)
	}))
	assert.Greater(t, wire.Len(), 4000)
}

func TestScatteredPointersKeepTheirOrderAndSharing(t *testing.T) {
	type point struct{ X, Y int64 }
	random, points := rand.New(rand.NewPCG(1, 2)), make([]point, 100_000)
	sent := make([]*point, 30_001)
	for i := range sent {
		if random.IntN(10) > 0 {
			sent[i] = &points[random.IntN(len(points))]
			*sent[i] = point{random.Int64(), random.Int64()}
		}
	}
	got := roundTrip(t, sent)
	require.Equal(t, sent, got)
	copies, originals := map[*point]*point{}, map[*point]*point{}
	for i, p := range sent {
		if _, seen := copies[p]; !seen {
			copies[p], originals[got[i]] = got[i], p
		}
		require.True(t, copies[p] == got[i] && originals[got[i]] == p, "element %d", i)
	}
}
