package object_test

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"
	"unique"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/rdmanet/object"
)

func refused[T any](t *testing.T, path string) {
	t.Helper()
	var (
		wire tape
		zero T
	)
	err := object.NewSender[T](&wire).Send(zero)
	assert.ErrorIs(t, err, object.ErrUnsupported)
	assert.ErrorContains(t, err, path)
	assert.Zero(t, wire.Len())
	_, err = object.NewReceiver[T](&wire).Receive()
	assert.ErrorIs(t, err, object.ErrUnsupported)
	assert.ErrorIs(t, object.Register[T]("refused"), object.ErrUnsupported)
}

func TestTypesThatCannotTravel(t *testing.T) {
	type job struct {
		Steps []*struct{ run map[string]func() }
	}
	refused[job](t, "job.Steps[].run[] is a func()")
	refused[*job](t, "job.Steps[].run[] is a func()")
	refused[map[chan int]int](t, "[key] is a chan int")
	refused[struct{ P [2]unsafe.Pointer }](t, ".P[] is a unsafe.Pointer")
	refused[struct{ C *net.TCPConn }](t, "another process")
	refused[struct{ H unique.Handle[string] }](t, ".H")
}

func differs[S, R any](t *testing.T, texts ...string) {
	t.Helper()
	var zero S
	_, err := decode[R](encode(t, zero))
	assert.ErrorIs(t, err, object.ErrMismatch)
	for _, text := range texts {
		assert.ErrorContains(t, err, text)
	}
}

func TestTheFirstDifferenceIsNamed(t *testing.T) {
	type (
		old struct{ Items []struct{ ID, Size int32 } }
		now struct {
			Items []struct {
				ID   int32
				Size int64
			}
		}
		renamed old
	)
	differs[old, now](t, "now.Items[].Size", `"int32"`, `"int64"`)
	differs[struct{ A, B int }, struct{ B, A int }](t, "field A", "field B")
	differs[struct{ A, B int }, struct{ A int }](t, "field B", "end")
	differs[[3]int, [4]int](t, "length 3", "length 4")
	differs[*int, []int](t, "ptr", "slice")
	type other int
	differs[struct{ A, B *int }, struct {
		A *int
		B *other
	}](t, ".B", "the same")
	_, err := decode[renamed](encode(t, old{}))
	assert.NoError(t, err, "the names of types are free")
}

func TestAnotherKindOfMachineOrStream(t *testing.T) {
	for at, text := range map[int]string{8: "both ends must be upgraded together", 9: "ArenaSender", 10: "words", 11: "byte order"} {
		b := encode(t, 1)
		b[at] ^= 12
		_, err := decode[int](b)
		assert.ErrorIs(t, err, object.ErrMismatch)
		assert.ErrorContains(t, err, text)
	}
	_, err := decode[int]([]byte("GET / HTTP/1.1\r\n\r\n"))
	assert.ErrorIs(t, err, object.ErrCorrupt)
}

func TestRegisteredTypesMustAgree(t *testing.T) {
	b := encode[any](t, square{1})
	_, err := decode[any](bytes.Replace(b, []byte("square"), []byte("circle"), 1))
	assert.ErrorIs(t, err, object.ErrUnregistered)
	assert.ErrorContains(t, err, `"circle"`)
	_, err = decode[any](bytes.Replace(b, []byte("float32"), []byte("float64"), 1))
	assert.ErrorContains(t, err, "square.side")
	_, err = decode[shape](encode[any](t, 5))
	assert.ErrorContains(t, err, "int does not implement")

	assert.NoError(t, object.Register[square]("square"))
	assert.NoError(t, object.Register[[]string]("strings"))
	assert.ErrorContains(t, object.Register[square]("other"), `it is "square"`)
	assert.ErrorContains(t, object.Register[cell]("square"), "is the name of")
	assert.Error(t, object.Register[cell](""))
	assert.ErrorIs(t, object.Register[shape]("shape"), object.ErrUnsupported)
}

func TestARefusedValueLeavesTheStreamWorking(t *testing.T) {
	var deepKey any
	for range 100 {
		deepKey = nested{inner: deepKey}
	}
	mustRegister[map[any]int]("keys")
	for name, c := range map[string]struct {
		value any
		err   error
	}{
		"unregistered": {cell{}, object.ErrUnregistered},
		"func":         {t.Name, object.ErrUnsupported},
		"slice":        {make([]byte, 9<<20), object.ErrTooLarge},
		"string":       {string(make([]byte, 9<<20)), object.ErrTooLarge},
		"key":          {map[any]int{deepKey: 1}, object.ErrTooLarge},
	} {
		t.Run(name, func(t *testing.T) {
			var wire tape
			s, r := object.NewSender[[]any](&wire), object.NewReceiver[[]any](&wire)
			s.MaxSize, r.MaxSize = 8<<20, 8<<20
			assert.ErrorIs(t, s.Send([]any{square{1}, c.value}), c.err)
			assert.Zero(t, wire.Len())

			assert.ErrorIs(t, s.Send([]any{holder{}, newGraph(1, 200), make([]byte, 1<<20), c.value}), c.err)
			assert.Positive(t, wire.Len())
			want := []any{square{2}, holder{}, newGraph(2, 20)}
			require.NoError(t, s.Send(want))
			got, err := r.Receive()
			require.NoError(t, err)
			assert.Empty(t, difference(want, got))
		})
	}
}

func TestTheReceiversLimit(t *testing.T) {
	r := object.NewReceiver[[]byte](tapeOf(encode(t, make([]byte, 900), make([]byte, 900), make([]byte, 1001), nil)))
	r.MaxSize = 1000
	for _, want := range []error{nil, nil, object.ErrTooLarge, object.ErrTooLarge} {
		_, err := r.Receive()
		assert.ErrorIs(t, err, want)
	}
}

func TestEveryCutIsAnError(t *testing.T) {
	b, empty := encode(t, &sample{Knot: newKnot(3, 2, 2), Node: newGraph(3, 6), Zone: zone("Asia/Kolkata")}), len(preambleOf[*sample](t))
	for n := 1; n < len(b); n += 1 + n/4000 {
		v, err := decode[*sample](b[:n])
		if n != empty { // which is a stream without values
			require.ErrorIs(t, err, io.ErrUnexpectedEOF, "cut at %d", n)
		}
		require.Nil(t, v)
	}
}

func allocatedBy(f func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	f()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func preambleOf[T any](t testing.TB) []byte {
	var zero T
	b := encode(t, zero)
	return slices.Clip(b[:16+binary.LittleEndian.Uint32(b[12:])])
}

func chunkOf(root []byte) []byte {
	return append(binary.LittleEndian.AppendUint32(nil, uint32(1+len(root))), append([]byte{'g'}, root...)...)
}

// The markers of a reference.
const markNil, markRepeat, markInner, markNew = 1, 2, 3, 4

// forge returns a stream of Ts with one chunk.
func forge[T any](t testing.TB, root ...byte) []byte {
	return append(preambleOf[T](t), chunkOf(root)...)
}

func claims[T any](t *testing.T, root []byte) {
	t.Helper()
	b := forge[T](t, root...)
	var err error
	assert.Less(t, allocatedBy(func() { _, err = decode[T](b) }), uint64(3<<20), "%x", root)
	assert.True(t, errors.Is(err, io.ErrUnexpectedEOF) || errors.Is(err, object.ErrTooLarge), "%v", err)
}

func TestClaimsAloneAllocateLittle(t *testing.T) {
	type big struct {
		Next *big
		Data [64 << 10]byte
	}
	for _, n := range []uint64{1 << 20, 1 << 26, 1 << 40, 1<<63 - 1} {
		length := binary.AppendUvarint([]byte{markNew}, n)
		claims[[]int64](t, length)
		claims[[]*big](t, length)
		claims[map[int]string](t, length)
		claims[map[struct{}]struct{}](t, length)
		claims[string](t, length[1:])
	}
	claims[*big](t, bytes.Repeat([]byte{255}, 100))
}

func TestEarlierValuesEarnALaterClaimNothing(t *testing.T) {
	r := object.NewReceiver[[]byte](tapeOf(append(encode(t, make([]byte, 8<<20)), chunkOf(binary.AppendUvarint([]byte{markNew}, 200<<20))...)))
	must(r.Receive())
	assert.Less(t, allocatedBy(func() {
		_, err := r.Receive()
		assert.ErrorIs(t, err, io.ErrUnexpectedEOF)
	}), uint64(1<<20))
}

func TestMistakesWithSendersAreNamed(t *testing.T) {
	r := object.NewReceiver[int](tapeOf(append(encode(t, 1), encode(t, 2)...)))
	must(r.Receive())
	_, err := r.Receive()
	assert.ErrorContains(t, err, "a second sender")
	assert.ErrorContains(t, (&object.Sender[int]{Tree: true}).Send(1), "New")
	_, err = new(object.Receiver[int]).Receive()
	assert.ErrorContains(t, err, "New")
}

func TestImpossibleValuesAreCorrupt(t *testing.T) {
	isCorrupt := func(_ any, err error) { t.Helper(); assert.ErrorIs(t, err, object.ErrCorrupt) }
	isCorrupt(decode[bool](forge[bool](t, 2, 0)))
	isCorrupt(decode[[][2]bool](forge[[][2]bool](t, markNew, 2, 0, 1, 1, 2, 0)))
	isCorrupt(decode[*int8](forge[*int8](t, markRepeat, 0, 0)))
	isCorrupt(decode[*int8](forge[*int8](t, markNew+1, 0, 0)))
	isCorrupt(decode[*int8](forge[*int8](t, markInner, 0, 0, 0)))
	isCorrupt(decode[map[int8]int8](forge[map[int8]int8](t, markNew, 2, 1, 1, 1, 2, 0)))
	isCorrupt(decode[any](forge[any](t, 3, 0)))
	type two struct {
		A *int8
		B *uint8
	}
	isCorrupt(decode[two](forge[two](t, markNew, 7, markRepeat, 0, 0))) // B claims to be A

	var key tape // an interface that holds a slice, in the place of a key
	require.NoError(t, object.NewSender[any](&key).Send([]byte{}))
	isCorrupt(decode[map[any]int](forge[map[any]int](t, append([]byte{markNew, 1, 1}, key.Bytes()[len(forge[any](t)):]...)...)))
}

// A peer may choose any offset, type and length for what leads into a block.
func TestReferencesIntoBlocksAreChecked(t *testing.T) {
	type record struct {
		Count int64
		Text  string
		On    [8]bool
		Bytes [8]byte
	}
	type all struct {
		Records []record
		Count   *int64
		On      []bool
	}
	const records, counts, end = 3, 7, 1 // the codes of regions
	size, on := byte(unsafe.Sizeof(record{})), byte(unsafe.Offsetof(record{}.On))
	receive := func(root []byte, pieces ...byte) (all, error) {
		stream := forge[all](t, slices.Concat([]byte{1, records, 2, end, markNil}, root, pieces, []byte{end, 0})...)
		stream[len(preambleOf[all](t))+4] = 'b'
		return decode[all](stream)
	}
	for offset := range 2*size + 9 {
		_, err := receive([]byte{markInner, 0, offset, markNil})
		assert.Equal(t, offset == 0 || offset == size, err == nil, "a pointer to %d: %v", offset, err)
		for room := range byte(11) {
			_, err := receive([]byte{markNil, markInner, 0, offset, 1, room})
			fits := offset < 2*size && offset%size >= on && room > 0 && offset%size+room <= on+8
			assert.Equal(t, fits, err == nil, "a slice of %d at %d: %v", room, offset, err)
		}
	}
	count, second := binary.NativeEndian.AppendUint64(nil, 77), []byte{markInner, 0, size, markNil}
	assert.EqualValues(t, 77, *must(receive(second, append([]byte{counts, 1, size}, count...)...)).Count)
	_, err := receive(second, append([]byte{counts, 1, 8}, count...)...)
	assert.ErrorContains(t, err, "memory of its type", "a number over a string's pointer")
	_, err = receive(second, slices.Concat([]byte{counts, 2, 0}, count, count)...)
	assert.ErrorContains(t, err, "memory of its type", "numbers that run on into a string")
}

// sample has a part of every form.
type sample struct {
	Knot  *knot
	Node  *node
	Zone  *time.Location
	Times map[time.Time]bool
	Group *sync.WaitGroup
}

func newSample(seed uint64, n int) sample {
	switch seed % 4 {
	case 0:
		return sample{Node: newGraph(seed, n)}
	case 1:
		at := time.Unix(int64(seed), 0).In(zone([]string{"Asia/Kolkata", "Etc/GMT+5", "America/Phoenix"}[seed%3]))
		return sample{Zone: at.Location(), Times: map[time.Time]bool{at: true, at.UTC(): false}, Group: new(sync.WaitGroup)}
	default:
		return sample{Knot: newKnot(seed, n-1, 2+int(seed%5))}
	}
}

// survives checks that a stream gives errors or values that are whole.
func survives(t *testing.T, stream []byte) {
	var values []sample
	allocated := allocatedBy(func() {
		r := object.NewReceiver[sample](tapeOf(stream))
		for v, err := r.Receive(); err == nil; v, err = r.Receive() {
			values = append(values, v)
		}
	})
	require.Less(t, allocated, uint64(4<<20+4*32*len(stream)))
	for _, v := range values {
		// The sender follows every reference, and refuses memory that has two types.
		var wire tape
		if err := object.NewSender[sample](&wire).Send(v); err != nil {
			require.Regexp(t, "has the time zone|has two keys", err.Error())
			continue
		}
		must(object.NewReceiver[sample](&wire).Receive())
		if v.Zone != nil {
			assert.NotEmpty(t, time.Date(2100, 7, 1, 0, 0, 0, 0, v.Zone).String())
		}
	}
}

func TestDamagedStreams(t *testing.T) {
	random, from := rand.New(rand.NewPCG(7, 7)), len(preambleOf[sample](t))
	for seed := range uint64(40) {
		whole := encode(t, newSample(seed, 5), newSample(seed, 2))
		for range scaled(100) {
			b := slices.Clone(whole)
			for range 1 + random.IntN(3) {
				b[from+random.IntN(len(b)-from)] = byte(random.IntN(1 << random.IntN(9)))
			}
			survives(t, b)
		}
	}
	runtime.GC()
}

// FuzzGraph adds the preamble, and unless framed is set the length of one chunk.
func FuzzGraph(f *testing.F) {
	head := preambleOf[sample](f)
	for seed := range uint64(48) {
		if b := encode(f, newSample(seed, 1+int(seed%3)))[len(head):]; len(b) < 2<<10 {
			f.Add(b[4:], false)
			f.Add(b, true)
		}
	}
	f.Fuzz(func(t *testing.T, b []byte, framed bool) {
		if !framed {
			b = append(binary.LittleEndian.AppendUint32(nil, uint32(len(b))), b...)
		}
		survives(t, slices.Concat(head, b))
	})
}
