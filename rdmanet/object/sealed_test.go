package object_test

import (
	"embed"
	"encoding/binary"
	"math"
	"math/bits"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/rdmanet/object"
)

// Release 417c260 sealed these on linux/amd64. They stand for what users have
// stored, so they are never made again, and the types below never change.
//
//go:embed testdata/sealed-1
var sealedByTheRelease embed.FS

func openStored[T any](t *testing.T, name string) (*object.Arena, object.Ref[T]) {
	t.Helper()
	if bits.UintSize != 64 || binary.NativeEndian.Uint16([]byte{1, 0}) != 1 {
		t.Skip("the stored arenas have words of 64 bits, in little-endian order")
	}
	stored := must(sealedByTheRelease.ReadFile("testdata/sealed-1/" + name))
	a, root, err := object.Open[T](append(make([]byte, 0, len(stored)), stored...))
	require.NoError(t, err)

	// What has been opened is sealed as the same bytes again.
	var wire tape
	again := must(object.NewArena(len(stored) + 8))
	require.NoError(t, object.NewArenaSender[T](&wire).Send(a, root))
	assert.Equal(t, stored, must(object.Seal(again, must(object.NewArenaReceiver[T](&wire).Receive(again)))))
	return a, root
}

func at[T any](a *object.Arena, r object.Ref[T]) *T { return must(must(object.ViewOf[T](a)).At(r)) }

func elements[T any](a *object.Arena, s object.Slice[T]) []T {
	return must(must(object.ViewOf[T](a)).Elements(s))
}

func text(a *object.Arena, s object.String) string { return string(must(a.Bytes(s))) }

type storedNumbers struct {
	Yes, No bool
	I8      int8
	I16     int16
	I32     int32
	I64     int64
	I       int
	U8      uint8
	U16     uint16
	U32     uint32
	U64     uint64
	U       uint
	Word    uintptr
	F32     float32
	F64     float64
	C64     complex64
	C128    complex128
	_       uint16
	grid    [2][2]struct {
		on bool
		n  int32
	}
	None struct{}
}

func TestStoredNumbersOpen(t *testing.T) {
	want := storedNumbers{
		Yes: true, I8: -8, I16: -1616, I32: -32323232, I64: math.MinInt64, I: -7, U8: 200, U16: 60000, U32: 4000000000,
		U64: math.MaxUint64, U: 9, Word: 0xfeed, F32: 1.5, F64: math.Pi, C64: 1 - 2i, C128: -3 + 4.25i,
	}
	want.grid[0][1].on, want.grid[0][1].n, want.grid[1][0].n = true, 1, -10
	assert.Equal(t, want, *at(openStored[storedNumbers](t, "numbers")))
}

type (
	storedStop struct {
		Name  object.String
		Next  object.Ref[storedStop]
		Lines object.Slice[storedLine]
	}
	storedLine struct {
		Night   bool
		To      object.Ref[storedStop]
		Minutes object.Slice[uint16]
	}
)

func TestStoredCyclesOpen(t *testing.T) {
	a, first := openStored[storedStop](t, "cycles")
	second := at(a, first).Next
	third := at(a, second).Next
	assert.Equal(t, first, at(a, third).Next)
	type line struct {
		night   bool
		to      object.Ref[storedStop]
		minutes []uint16
	}
	for ref, want := range map[object.Ref[storedStop]]struct {
		name  string
		lines []line
	}{
		first:  {"Harbour", []line{{false, second, []uint16{5, 25, 45}}, {true, first, nil}}},
		second: {"", nil},
		third:  {"Zürich \x00 Hauptbahnhof", []line{{true, object.Ref[storedStop]{}, []uint16{5, 25, 45}}}},
	} {
		var lines []line
		for _, l := range elements(a, at(a, ref).Lines) {
			lines = append(lines, line{l.Night, l.To, elements(a, l.Minutes)})
		}
		assert.Equal(t, want.name, text(a, at(a, ref).Name))
		assert.Equal(t, want.lines, lines)
	}
	assert.Equal(t, elements(a, at(a, first).Lines)[0].Minutes, elements(a, at(a, third).Lines)[0].Minutes)
}

func TestStoredSlicesOfStringsOpen(t *testing.T) {
	a, root := openStored[object.Slice[object.Slice[object.String]]](t, "strings")
	rows := elements(a, *at(a, root))
	require.Len(t, rows, 6)
	for i, row := range rows {
		require.Equal(t, i, row.Len())
		for j, s := range elements(a, row) {
			assert.Equal(t, strings.Repeat("abcdefg"[j:], i*j), text(a, s))
		}
	}
}

type storedAccount struct {
	mu      sync.Mutex //nolint:unused // It is part of what is stored.
	rw      [2]sync.RWMutex
	pending sync.WaitGroup
	Balance int64
}

func TestStoredLocksOpen(t *testing.T) {
	assert.Equal(t, &storedAccount{Balance: 1234}, at(openStored[storedAccount](t, "locks")))
}

func TestAStoredArenaWithoutARootOpens(t *testing.T) {
	a, root := openStored[int32](t, "empty")
	assert.True(t, root.IsNil())
	assert.Equal(t, 16, a.Len())
}
