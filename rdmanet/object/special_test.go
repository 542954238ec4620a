package object_test

import (
	"context"
	"errors"
	"hash/maphash"
	"io"
	"math"
	"math/big"
	"os"
	"reflect"
	"regexp"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"
	_ "time/tzdata"
	"unique"
	"weak"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/rdmanet/object"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

// refusedValue checks the error for v, and that the stream goes on, whether or not
// bytes had been sent.
func refusedValue[T any](t *testing.T, v T, texts ...string) {
	t.Helper()
	type message struct {
		Before []byte
		Value  T
	}
	var wire tape
	s, r := object.NewSender[message](&wire), object.NewReceiver[message](&wire)
	for _, before := range []int{0, 100 << 10} {
		err := s.Send(message{make([]byte, before), v})
		assert.True(t, errors.Is(err, object.ErrUnsupported) || errors.Is(err, object.ErrUnregistered), "%v", err)
		require.NoError(t, s.Send(message{Before: []byte("next")}))
		assert.Equal(t, "next", string(must(r.Receive()).Before))
	}
	err := object.NewSender[T](&wire).Send(v)
	for _, text := range texts {
		assert.ErrorContains(t, err, text)
	}
}

func TestLocksArriveFree(t *testing.T) {
	type renamed sync.Mutex
	type all struct {
		sync.Mutex
		N       int
		read    sync.RWMutex
		write   *sync.RWMutex
		stripes [2]sync.Mutex
		renamed renamed
		mine    sync.Locker
	}
	mustRegister[*sync.Mutex]("mutex")
	sent := &all{N: 7, write: new(sync.RWMutex)}
	sent.mine = &sent.Mutex
	locks := func(v *all) []sync.Locker {
		return []sync.Locker{v.mine, v.read.RLocker(), v.write, &v.stripes[1], (*sync.Mutex)(&v.renamed)}
	}
	for _, l := range locks(sent) {
		l.Lock()
		defer l.Unlock()
	}
	got := roundTrip(t, sent)
	assert.Equal(t, &all{N: 7, write: new(sync.RWMutex), mine: new(sync.Mutex)}, got)
	assert.Same(t, &got.Mutex, got.mine)
}

func TestLocksInArenas(t *testing.T) {
	a, into := must(object.NewArena(4<<10)), must(object.NewArena(4<<10))
	root, account, err := must(object.ViewOf[storedAccount](a)).New()
	require.NoError(t, err)
	account.Balance = 7
	account.rw[1].Lock()
	_, err = object.Seal(a, root)
	assert.ErrorContains(t, err, "storedAccount.rw[1] is a lock that is held")

	var wire tape
	s := object.NewArenaSender[storedAccount](&wire)
	require.NoError(t, s.Send(a, root))
	assert.Equal(t, &storedAccount{Balance: 7}, at(into, must(object.NewArenaReceiver[storedAccount](&wire).Receive(into))))
	assert.False(t, account.rw[1].TryRLock())
	account.rw[1].Unlock()

	account.pending.Add(1)
	assert.ErrorContains(t, s.Send(a, root), "storedAccount.pending is a sync.WaitGroup")
}

func TestLibraryTypesKeepTheirMeaning(t *testing.T) {
	type all struct {
		done, fresh sync.Once
		idle        sync.WaitGroup
		count       atomic.Int64
		value       atomic.Value
		self        atomic.Pointer[all]
		text        strings.Builder
		number      *big.Int
		pattern     *regexp.Regexp
		word        uintptr
	}
	sent := &all{number: new(big.Int).Lsh(big.NewInt(-3), 200), pattern: regexp.MustCompile(`^(\pL+)-(x|\d+)$`), word: 9}
	sent.done.Do(func() {})
	sent.idle.Add(1)
	sent.idle.Done()
	sent.count.Add(5)
	sent.value.Store("stored")
	sent.self.Store(sent)
	sent.text.WriteString("be")
	got := roundTrip(t, sent)
	got.done.Do(func() { got.text.WriteString("gone") })
	got.fresh.Do(func() { got.text.WriteString("gun") })
	got.idle.Wait()
	assert.Equal(t, []any{"begun", int64(5), "stored", uintptr(9)}, []any{got.text.String(), got.count.Load(), got.value.Load(), got.word})
	assert.Same(t, got, got.self.Load())
	assert.Zero(t, got.number.Cmp(sent.number))
	assert.Equal(t, []string{"größe-12", "größe", "12"}, got.pattern.FindStringSubmatch("größe-12"))
}

func TestTypesOfOneProcessAreRefused(t *testing.T) {
	type renamed unique.Handle[int]
	refused[*struct{ C sync.Cond }](t, ".C is a sync.Cond; it means nothing")
	refused[*struct{ P sync.Pool }](t, ".P is a sync.Pool; it means nothing")
	refused[*struct{ M sync.Map }](t, ".M is a sync.Map; send its entries")
	refused[struct{ T *time.Timer }](t, ".T is a time.Timer; it means nothing")
	refused[struct{ R *os.Root }](t, ".R is a os.Root; it means nothing")
	refused[struct{ P *os.Process }](t, ".P is a os.Process; it means nothing")
	refused[struct{ V reflect.Value }](t, ".V is a reflect.Value; send its value")
	refused[struct{ W weak.Pointer[int] }](t, ".W is a weak.Pointer[int]; send its value")
	refused[struct{ H renamed }](t, ".H is a object_test.renamed; send its value")
	refused[struct{ L time.Location }](t, ".L is a time.Location; send a *time.Location")
}

type (
	plainError    struct{ code int }
	matchingError struct{ code int }
)

func (*plainError) Error() string    { return "plain" }
func (*matchingError) Error() string { return "matching" }

func (e *matchingError) Is(target error) bool {
	other, ok := target.(*matchingError)
	return ok && *e == *other
}

var errPlain, errMatching error = &plainError{1}, &matchingError{2}

func TestValuesOfOneProcessAreRefused(t *testing.T) {
	type job struct {
		running sync.WaitGroup
		seeds   map[string][2]maphash.Seed
		hash    maphash.Hash
		next    *job
		ctx     context.Context
		errs    []error
		extra   any
	}
	mustRegister[*plainError]("plain")
	mustRegister[*matchingError]("matching")
	mustRegister[*job]("job")
	busy, hashed := new(job), new(job)
	busy.running.Add(1)
	must(hashed.hash.WriteString("x"))
	refusedValue(t, &job{extra: &job{next: busy}}, "job.extra.(*object_test.job).next.running is a sync.WaitGroup", "wait for them")
	refusedValue(t, hashed, "job.hash is a maphash.Hash")
	refusedValue(t, &job{seeds: map[string][2]maphash.Seed{"": {1: maphash.MakeSeed()}}}, "job.seeds[][1] is a maphash.Seed")
	refusedValue(t, &job{ctx: context.Background()}, "job.ctx holds a context.")
	refusedValue(t, &job{extra: reflect.TypeFor[int]()}, "job.extra holds a *reflect.rtype")
	refusedValue(t, &job{errs: []error{nil, io.EOF}}, "job.errs[1] holds a *errors.errorString", "send its text")
	refusedValue(t, &job{errs: []error{&plainError{1}, errPlain}}, "job.errs[1].(*object_test.plainError) is an error", "Is method")
	refusedValue(t, []*plainError{{1}, {2}, errPlain.(*plainError)}, "[2] is an error") //nolint:errorlint // It is not wrapped.
	mustRegister[keyedError]("keyed")
	refusedValue(t, &job{errs: []error{errKeyed}}, "job.errs[0]", "Is method")
	for range 1000 {
		busy = &job{next: busy}
	}
	refusedValue(t, busy, ".next … .next")

	got := roundTrip(t, []error{&plainError{3}, errMatching})
	assert.Equal(t, &plainError{3}, got[0])
	assert.ErrorIs(t, got[1], errMatching)
}

type keyedError struct {
	code int
	key  *int
}

func (keyedError) Error() string { return "keyed" }

var errKeyed error = keyedError{1, &staticKey}

var staticKey int

func TestErrorOutsideTheHeapTravels(t *testing.T) {
	region := must(rma.Allocate(64))
	defer region.Close()
	view := must(rma.View[plainError](region, 0, 1))
	view[0] = plainError{7}
	assert.Equal(t, &plainError{7}, roundTrip(t, &view[0]))
}

func zone(name string) *time.Location { return must(time.LoadLocation(name)) }

// sameZone compares from before the first transition to long after the last.
func sameZone(t *testing.T, want, got *time.Location) {
	t.Helper()
	for at := time.Date(1800, 1, 1, 0, 0, 0, 0, time.UTC); at.Year() < 2200; at = at.Add(1111 * time.Hour) {
		if a, b := at.In(want), at.In(got); a.String() != b.String() || a.IsDST() != b.IsDST() {
			require.Failf(t, "the zones differ", "%v became %v", a, b)
		}
	}
}

func TestZonesKeepTheirRules(t *testing.T) {
	type meeting struct {
		At time.Time
		In *time.Location
	}
	var wire tape
	s, r := object.NewSender[meeting](&wire), object.NewReceiver[meeting](&wire)
	// The receiver's database has no zone of this name.
	const header = "TZif2" + "\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00\x00"
	private := must(time.LoadLocationFromTZData("Ship", []byte(header+"\x00\x00\x00\x00\x00\x00\x00\x00"+header+
		"\x00\x00\x00\x01\x00\x00\x00\x04"+"\x00\x00\x0e\x10\x00\x00"+"AAA\x00"+"\nAAA-1BBB,M2.1.0,M8.1.0\n")))
	for _, l := range []*time.Location{
		zone("Europe/Berlin"), zone("America/Sao_Paulo"), zone("Australia/Lord_Howe"), zone("Africa/Casablanca"), zone("Europe/Dublin"),
		zone("Etc/GMT+5"), private, time.FixedZone("", -12345), time.FixedZone("UTC", 0), new(time.Location), time.UTC, time.Local,
	} {
		sent := meeting{time.Date(2026, 1, 15, 9, 0, 0, 5, l), l}
		require.NoError(t, s.Send(sent))
		got := must(r.Receive())
		assert.Equal(t, sent.At.AddDate(0, 6, 0).String(), got.At.AddDate(0, 6, 0).String())
		assert.Equal(t, l.String(), got.In.String())
		assert.Same(t, got.In, got.At.Location())
		sameZone(t, l, got.In)

		require.NoError(t, s.Send(sent))
		assert.Less(t, wire.Len(), 30, "a zone is sent once")
		assert.Equal(t, got, must(r.Receive()))
	}
	assert.Nil(t, roundTrip(t, meeting{}).In)
}

func TestTheSendersLocalZoneIsKept(t *testing.T) {
	defer func(l *time.Location) { time.Local = l }(time.Local)
	time.Local = zone("Europe/Berlin")
	sent := time.Date(2026, 1, 15, 9, 0, 0, 0, time.Local)
	stream := encode(t, sent)

	time.Local = zone("Africa/Algiers") // which is CET too, but also in summer
	sameZone(t, sent.Location(), must(decode[time.Time](stream)).Location())
	time.Local = zone("Europe/Berlin")
	assert.Same(t, time.Local, must(decode[time.Time](stream)).Location())
}

func TestAStreamOfManyZones(t *testing.T) {
	var wire tape
	s, r := object.NewSender[[]any](&wire), object.NewReceiver[[]any](&wire)
	for round := range 40 {
		var sent []any
		for i := range round * round {
			sent = append(sent, time.Unix(0, 0).In(time.FixedZone("Z", i*round)))
		}
		assert.Error(t, s.Send(append(sent, cell{})))
		require.NoError(t, s.Send(sent))
		require.Equal(t, sent, must(r.Receive()))
	}
	refusedValue(t, []time.Time{{}, time.Now().In(time.FixedZone(strings.Repeat("x", 1<<20), 0))}, "[1] has the time zone")
}

func TestKeysThatWouldBecomeOneAreRefused(t *testing.T) {
	type (
		stamped struct {
			at [1]time.Time
			n  float64
		}
		guarded struct{ mu sync.Mutex }
		index   struct {
			byTime  map[time.Time]int
			byStamp map[stamped]int
			byAny   map[any]int
			byZone  map[*time.Location]int
			byEmpty map[*struct{}]int
			byLock  map[guarded]int
		}
	)
	now := time.Now()
	wall, berlin, again := now.Round(0), zone("Europe/Berlin"), zone("Europe/Berlin")
	var empties [2]struct {
		a struct{}
		_ int
	}
	var held guarded
	held.mu.Lock()
	byLock := map[guarded]int{{}: 1}
	reflect.ValueOf(byLock).SetMapIndex(reflect.ValueOf(&held).Elem(), reflect.ValueOf(2))
	for _, c := range []struct {
		field string
		value index
	}{
		{"byTime", index{byTime: map[time.Time]int{now: 1, wall: 2}}},
		{"byTime", index{byTime: map[time.Time]int{wall.In(berlin): 1, wall.In(again): 2}}},
		{"byStamp", index{byStamp: map[stamped]int{{at: [1]time.Time{now}}: 1, {at: [1]time.Time{wall}}: 2}}},
		{"byAny", index{byAny: map[any]int{nested{inner: now}: 1, nested{inner: wall}: 2}}},
		{"byZone", index{byZone: map[*time.Location]int{berlin: 1, again: 2}}},
		{"byEmpty", index{byEmpty: map[*struct{}]int{&empties[0].a: 1, &empties[1].a: 2}}},
		{"byLock", index{byLock: byLock}},
	} {
		refusedValue(t, c.value, "index."+c.field+" has two keys")
	}

	sent := index{
		byTime:  map[time.Time]int{now: 1, now.Add(1): 2, now.UTC(): 3, now.In(berlin): 4},
		byStamp: map[stamped]int{{[1]time.Time{now}, math.NaN()}: 1, {[1]time.Time{wall}, math.NaN()}: 2},
		byAny:   map[any]int{nested{inner: now}: 1, now: 2},
		byEmpty: map[*struct{}]int{nil: 1, {}: 2},
	}
	got := roundTrip(t, sent)
	assert.Equal(t, []int{4, 2, 2}, []int{len(got.byTime), len(got.byStamp), len(got.byEmpty)})
	assert.Equal(t, map[any]int{nested{inner: wall}: 1, wall: 2}, got.byAny)
	assert.Equal(t, 1, sent.byAny[nested{inner: now}], "the sender's keys are unchanged")
}
