package object_test

import (
	"bytes"
	"container/list"
	"container/ring"
	"embed"
	"go/ast"
	"go/format"
	"go/parser"
	"go/token"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"unsafe"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/rdmanet/object"
)

func TestRandomKnotsKeepTheirAliasing(t *testing.T) {
	collectConstantly(t)
	wire := &tape{piece: 777}
	s, r := object.NewSender[*knot](wire), object.NewReceiver[*knot](wire)
	var shared int
	for seed := range uint64(scaled(1500)) {
		sent := newKnot(seed, int(seed%23), 1+int(seed%7))
		require.NoError(t, s.Send(sent), "seed %d", seed)
		got, err := r.Receive()
		require.NoError(t, err, "seed %d", seed)
		var a aliasing
		require.Empty(t, a.compare(sent, got), "seed %d", seed)
		shared += a.shared
	}
	assert.Greater(t, shared, scaled(100_000))
}

func TestTheComparisonSeesLostAliasing(t *testing.T) {
	type all struct {
		head, tail []int32
		one        *int32
	}
	tied := func(v []int32) *all { return &all{v[:1], v[1:3], &v[2]} }
	compare := func(change func(*all)) string {
		got := tied([]int32{1, 2, 3, 0})
		change(got)
		return new(aliasing).compare(tied([]int32{1, 2, 3, 4}), got)
	}
	assert.Empty(t, compare(func(*all) {}))
	assert.Contains(t, compare(func(v *all) { v.one = &slices.Clone(v.tail)[1] }), "shared")
	assert.Contains(t, compare(func(v *all) { v.head = slices.Clip(v.head) }), "no longer")
	assert.Contains(t, compare(func(v *all) { v.head = []int32{1, 2, 3, 0}[:1] }), "another")
	assert.Contains(t, compare(func(v *all) { v.head[:4][3] = 4 }), "spare")
}

// The slices are up to a megabyte long, so they cross words and pages of the
// sender's record of memory, and some are whole runs of pages.
func TestOverlapsAreFoundAtEveryScale(t *testing.T) {
	random, buffer := rand.New(rand.NewPCG(4, 4)), make([]byte, 4<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(buffer)
	var wire tape
	s, r := object.NewSender[[][]byte](&wire), object.NewReceiver[[][]byte](&wire)
	for round := range scaled(400) {
		var sent [][]byte
		for at := random.IntN(5000); at < 3<<20 && len(sent) < 1+round%30; {
			end := at + 1 + random.IntN(1<<random.IntN(21))
			sent, at = append(sent, buffer[at:end:end]), end
		}
		whole := sent[random.IntN(len(sent))]
		at := []int{0, len(whole) - 1, random.IntN(len(whole))}[random.IntN(3)]
		end := at + 1 + random.IntN(2)*random.IntN(len(whole)-at)
		sent = append(sent, whole[at:end:end])
		random.Shuffle(len(sent), func(i, j int) { sent[i], sent[j] = sent[j], sent[i] })

		require.NoError(t, s.Send(sent))
		got := must(r.Receive())
		for _, v := range [][][]byte{sent, got} {
			for _, part := range v {
				part[0]++
			}
		}
		require.True(t, slices.EqualFunc(sent, got, bytes.Equal), "round %d", round)
	}
}

func TestShortSlicesOfALargeBufferStaySmall(t *testing.T) {
	type fields struct{ Key, Rest, Prefix, None, Far []byte }
	buffer := bytes.Repeat([]byte("secret"), 1<<20)
	copy(buffer, "keyrest")
	copy(buffer[5<<20:], "far")
	sent := &fields{buffer[:3], buffer[3:7], buffer[:2], buffer[100:100], buffer[5<<20:][:3]}
	stream := encode(t, sent)
	assert.Less(t, len(stream), 1000)
	assert.NotContains(t, string(stream), "secret")
	got := must(decode[*fields](stream))
	assert.Equal(t, sent, got)
	assert.Equal(t, []int{7, 4, 7, 0, 3}, []int{cap(got.Key), cap(got.Rest), cap(got.Prefix), cap(got.None), cap(got.Far)})
	_ = append(got.Prefix, "YR"...)
	assert.Equal(t, "keY Rest", string(got.Key)+" "+string(got.Rest))
}

func TestRandomPartsOfALargeArray(t *testing.T) {
	type parts struct {
		runs   [4][]strand
		whole  [4]*strand
		fields [4]*int32
	}
	array := make([]strand, 5000)
	for i := range array {
		array[i] = strand{n: int32(i + 1), text: "x"}
	}
	random := rand.New(rand.NewPCG(5, 5))
	place := func() int { return random.IntN(2)*2000 + random.IntN(10) }
	for round := range scaled(100) {
		var sent parts
		for i := range sent.runs {
			sent.runs[i], sent.whole[i], sent.fields[i] = array[place():][:random.IntN(4)], &array[place()], &array[place()].n
		}
		require.Empty(t, (&aliasing{clipped: true}).compare(&sent, roundTrip(t, &sent)), "round %d", round)
	}
}

func TestWhatNothingReachesIsNotSent(t *testing.T) {
	type account struct{ Name, Password string }
	type view struct {
		Shown []account
		Name  *string
	}
	all := []account{{"ann", "shown"}, {"secret", "secret"}, {"cy", "secret"}}
	stream := encode(t, view{Shown: all[:1], Name: &all[2].Name})
	assert.NotContains(t, string(stream), "secret")
	got := must(decode[view](stream))
	assert.Equal(t, []account{{"ann", "shown"}, {}, {"cy", ""}}, got.Shown[:3])
	assert.Same(t, &got.Shown[:3][2].Name, got.Name)
}

func TestAnInterfaceThatIsCopiedSharesItsSlice(t *testing.T) {
	var held any = make([]int, 1, 2)
	got := roundTrip(t, []any{held, held})
	assert.Same(t, &got[0].([]int)[:2][1], &got[1].([]int)[:2][1])
}

// lateOverlap repeats a pointer, which lets the sender stop watching a type that
// cannot overlap. Only then come the two references that do.
func lateOverlap[P, Q any](t *testing.T, p *P, q Q) {
	t.Helper()
	type all struct {
		Repeats []*P
		Other   [1]*struct{ Q Q }
	}
	first := new(P)
	sent := &all{[]*P{first, first, p}, [1]*struct{ Q Q }{{q}}}
	assert.Empty(t, new(aliasing).compare(sent, roundTrip(t, sent)), "%T and %T", p, q)
}

func TestOverlapsAfterRepeats(t *testing.T) {
	type outer struct {
		_   int64
		row [3]int32
	}
	v := &outer{row: [3]int32{1, 2, 3}}
	lateOverlap(t, v, &v.row[1])
	lateOverlap(t, v, v.row[1:])
	lateOverlap(t, &v.row[1], v)
	lateOverlap(t, &v.row[1], (*tally)(&v.row[1]))
	lateOverlap(t, &v.row[1], any(&v.row))
	lateOverlap(t, (*[2]int32)(v.row[:]), (*[2]int32)(v.row[1:]))
	lateOverlap(t, v, map[*int32]slot{&v.row[2]: {}})
}

// Sent one by one, these suffixes would take gigabytes.
func TestOverlapsAreSentOnce(t *testing.T) {
	n := scaled(30_000)
	links := make([]link, 3*n)
	suffixes := make([][]link, n)
	for i := range suffixes {
		suffixes[i] = links[i:]
	}
	stream := encode(t, suffixes)
	assert.Less(t, len(stream), 50*n)
	got := must(decode[[][]link](stream))
	assert.Same(t, &got[0][n-1], &got[n-1][0])
}

func TestMemoryOfTwoTypesIsRefused(t *testing.T) {
	type both struct {
		Words []uint32
		Bytes []byte
	}
	words := []uint32{1, 2}
	refusedValue(t, both{words, unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 8)}, "both.Bytes, a []uint8", "both.Words, a []uint32")

	type tagged = map[int]struct {
		N int `json:"n"`
	}
	type maps struct {
		Plain  map[int]struct{ N int }
		Tagged tagged
	}
	m := map[int]struct{ N int }{}
	refusedValue(t, maps{m, tagged(m)}, "maps.Tagged is also in the value")
}

func TestAContainerList(t *testing.T) {
	type cache struct {
		order list.List
		byKey map[int]*list.Element
	}
	sent := &cache{byKey: map[int]*list.Element{}}
	var want []any
	for i := range 1000 {
		sent.byKey[i], want = sent.order.PushBack(i), append(want, i)
	}
	got := roundTrip(t, sent)
	got.order.MoveToFront(got.byKey[999])
	got.order.Remove(got.byKey[0])
	got.order.PushBack("new")
	var values []any
	for e := got.order.Front(); e != nil && len(values) < 2000; e = e.Next() {
		values = append(values, e.Value)
	}
	assert.Equal(t, slices.Concat([]any{999}, want[1:999], []any{"new"}), values)

	middle := roundTrip(t, sent.byKey[998]) // reaches the list's root before the list
	assert.Equal(t, 999, middle.Next().Value)
	assert.Nil(t, middle.Next().Next())
	assert.Empty(t, new(aliasing).compare(&sent.order, roundTrip(t, &sent.order)))
}

func TestAContainerRing(t *testing.T) {
	sent := ring.New(100)
	for i := range 100 {
		sent.Value, sent = i, sent.Next()
	}
	got := roundTrip(t, sent)
	assert.Empty(t, new(aliasing).compare(sent, got))
	assert.Equal(t, 10, got.Unlink(10).Len())
	assert.Equal(t, []any{90, 11, 99}, []any{got.Len(), got.Next().Value, got.Prev().Value})
}

//go:embed *.go
var sources embed.FS

func registerSyntax() {
	for name, register := range map[string]func(string) error{
		"ArrayType": object.Register[*ast.ArrayType], "AssignStmt": object.Register[*ast.AssignStmt], "BasicLit": object.Register[*ast.BasicLit],
		"BinaryExpr": object.Register[*ast.BinaryExpr], "BlockStmt": object.Register[*ast.BlockStmt], "BranchStmt": object.Register[*ast.BranchStmt],
		"CallExpr": object.Register[*ast.CallExpr], "CaseClause": object.Register[*ast.CaseClause], "ChanType": object.Register[*ast.ChanType],
		"CommClause": object.Register[*ast.CommClause], "CompositeLit": object.Register[*ast.CompositeLit], "DeclStmt": object.Register[*ast.DeclStmt],
		"DeferStmt": object.Register[*ast.DeferStmt], "Ellipsis": object.Register[*ast.Ellipsis], "EmptyStmt": object.Register[*ast.EmptyStmt],
		"ExprStmt": object.Register[*ast.ExprStmt], "Field": object.Register[*ast.Field], "ForStmt": object.Register[*ast.ForStmt],
		"FuncDecl": object.Register[*ast.FuncDecl], "FuncLit": object.Register[*ast.FuncLit], "FuncType": object.Register[*ast.FuncType],
		"GenDecl": object.Register[*ast.GenDecl], "GoStmt": object.Register[*ast.GoStmt], "Ident": object.Register[*ast.Ident],
		"IfStmt": object.Register[*ast.IfStmt], "ImportSpec": object.Register[*ast.ImportSpec], "IncDecStmt": object.Register[*ast.IncDecStmt],
		"IndexExpr": object.Register[*ast.IndexExpr], "IndexListExpr": object.Register[*ast.IndexListExpr], "InterfaceType": object.Register[*ast.InterfaceType],
		"KeyValueExpr": object.Register[*ast.KeyValueExpr], "LabeledStmt": object.Register[*ast.LabeledStmt], "MapType": object.Register[*ast.MapType],
		"ParenExpr": object.Register[*ast.ParenExpr], "RangeStmt": object.Register[*ast.RangeStmt], "ReturnStmt": object.Register[*ast.ReturnStmt],
		"SelectStmt": object.Register[*ast.SelectStmt], "SelectorExpr": object.Register[*ast.SelectorExpr], "SendStmt": object.Register[*ast.SendStmt],
		"SliceExpr": object.Register[*ast.SliceExpr], "StarExpr": object.Register[*ast.StarExpr], "StructType": object.Register[*ast.StructType],
		"SwitchStmt": object.Register[*ast.SwitchStmt], "TypeAssertExpr": object.Register[*ast.TypeAssertExpr], "TypeSpec": object.Register[*ast.TypeSpec],
		"TypeSwitchStmt": object.Register[*ast.TypeSwitchStmt], "UnaryExpr": object.Register[*ast.UnaryExpr], "ValueSpec": object.Register[*ast.ValueSpec],
	} {
		check(register(name))
	}
}

func TestAParsedPackage(t *testing.T) {
	registerSyntax()
	type parsed struct {
		positions *token.FileSet
		files     []*ast.File
		decls     []*ast.Decl // lead into the files
	}
	sent := &parsed{positions: token.NewFileSet()}
	entries := must(sources.ReadDir("."))
	for _, entry := range entries[:scaled(len(entries))] {
		f := must(parser.ParseFile(sent.positions, entry.Name(), must(sources.ReadFile(entry.Name())), parser.ParseComments))
		if sent.files = append(sent.files, f); len(f.Decls) > 0 {
			sent.decls = append(sent.decls, &f.Decls[len(f.Decls)-1])
		}
	}
	got := roundTrip(t, sent)
	runtime.GC()
	assert.Empty(t, difference(sent.files, got.files))
	assert.Same(t, &got.files[0].Decls[len(got.files[0].Decls)-1], got.decls[0])
	for i, f := range got.files {
		var want, text bytes.Buffer
		require.NoError(t, format.Node(&want, sent.positions, sent.files[i]))
		require.NoError(t, format.Node(&text, got.positions, f))
		assert.Equal(t, want.String(), text.String())
	}
}
