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
	"sync/atomic"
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
	refused[*struct{ P atomic.Pointer[int] }](t, ".P.v")
	refused[struct{ In *time.Location }](t, ".In is a time.Location; send its name")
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
	for at, text := range map[int]string{8: "version", 9: "ArenaSender", 10: "words", 11: "byte order"} {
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
	b, empty := encode(t, newGraph(3, 6)), len(preambleOf[*node](t))
	for n := 1; n < len(b); n += 1 + n/4000 {
		v, err := decode[*node](b[:n])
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
		length := binary.AppendUvarint([]byte{3}, n)
		claims[[]int64](t, length)
		claims[[]*big](t, length)
		claims[map[int]string](t, length)
		claims[map[struct{}]struct{}](t, length)
		claims[string](t, length[1:])
	}
	claims[*big](t, bytes.Repeat([]byte{255}, 100))
}

func TestEarlierValuesEarnALaterClaimNothing(t *testing.T) {
	r := object.NewReceiver[[]byte](tapeOf(append(encode(t, make([]byte, 8<<20)), chunkOf(binary.AppendUvarint([]byte{3}, 200<<20))...)))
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
	isCorrupt(decode[[][2]bool](forge[[][2]bool](t, 3, 2, 0, 1, 1, 2, 0)))
	isCorrupt(decode[*int8](forge[*int8](t, 2, 0, 0)))
	isCorrupt(decode[*int8](forge[*int8](t, 4, 0, 0)))
	isCorrupt(decode[any](forge[any](t, 3, 0)))
	type two struct {
		A *int8
		B *uint8
	}
	isCorrupt(decode[two](forge[two](t, 3, 7, 2, 0, 0))) // B claims to be A

	var key tape // an interface that holds a slice, in the place of a key
	require.NoError(t, object.NewSender[any](&key).Send([]byte{}))
	isCorrupt(decode[map[any]int](forge[map[any]int](t, append([]byte{3, 1}, key.Bytes()[len(forge[any](t)):]...)...)))
}

// survives checks that a stream gives errors or values that are whole.
func survives(t *testing.T, stream []byte) {
	var values []*node
	allocated := allocatedBy(func() {
		r := object.NewReceiver[*node](tapeOf(stream))
		for v, err := r.Receive(); err == nil; v, err = r.Receive() {
			values = append(values, v)
		}
	})
	require.Less(t, allocated, uint64(4<<20+4*32*len(stream)))
	for _, v := range values {
		roundTrip(t, v) // follows every reference
	}
}

func TestDamagedStreams(t *testing.T) {
	random, from := rand.New(rand.NewPCG(7, 7)), len(preambleOf[*node](t))
	for seed := range uint64(20) {
		whole := encode(t, newGraph(seed, 5), newGraph(seed, 2))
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

func FuzzGraph(f *testing.F) {
	head := preambleOf[*node](f)
	for seed := range uint64(24) {
		if b := encode(f, newGraph(seed, 1+int(seed%3))); len(b) < len(head)+4<<10 {
			f.Add(b[len(head)+5:], true)
			f.Add(b, false)
		}
	}
	f.Fuzz(func(t *testing.T, stream []byte, bare bool) {
		if bare {
			stream = slices.Concat(head, chunkOf(stream))
		}
		survives(t, stream)
	})
}
