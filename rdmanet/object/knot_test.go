package object_test

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"reflect"
	"slices"
	"sync"
	"time"
	"unsafe"
)

// knot has references of every kind that can lead into other values.
//
//nolint:unused // Reflection sets and reads the fields.
type knot struct {
	first  strand // shares its address with the knot
	mu     sync.Mutex
	grid   [2][3]int32
	wrap   struct{ only [1]strand } // has the size of what it holds
	at     time.Time
	toKnot *knot
	toTwin *twin
	toWrap *struct{ only [1]strand }
	toPart *strand
	toTwo  *[2]strand
	toInt  *int32
	toName *tally
	toPair *[2]int32
	toPtr  **knot
	toInts *[]int32
	toAny  *any
	toText *string
	toBool *bool
	toTime *time.Time
	toLock *sync.Mutex
	toNone *struct{}
	ints   []int32
	rows   [][3]int32
	parts  []strand
	knots  []knot
	ptrs   []*knot
	held   any
	index  map[*int32]slot
}

//nolint:unused // Reflection sets and reads the fields.
type (
	twin   knot
	tally  int32
	strand struct {
		n    int32
		on   bool
		text string
		back *knot
	}
	// slot has a number, by which the entries of two maps are paired.
	slot struct {
		number int
		part   *strand
	}
	parcel struct {
		ints []int32
		to   *bool
	}
)

var heldByKnots = []reflect.Type{
	reflect.TypeFor[*strand](), reflect.TypeFor[*[3]int32](), reflect.TypeFor[[]strand](), reflect.TypeFor[parcel](),
}

func init() {
	mustRegister[*strand]("strand")
	mustRegister[*[3]int32]("row")
	mustRegister[[]strand]("strands")
	mustRegister[parcel]("parcel")
}

// newKnot allocates some arrays, and ties references to random parts of them. One
// in sparseness is not nil, so that often only parts of an array are reached.
func newKnot(seed uint64, arrays, sparseness int) *knot {
	k := knotter{Rand: rand.New(rand.NewPCG(seed, 3)), sparseness: sparseness}
	root := new(knot)
	all := []reflect.Value{reflect.ValueOf(unsafe.Slice(root, 1))}
	for range arrays {
		all = append(all, reflect.ValueOf([]any{
			make([]knot, 1+k.IntN(3)), make([]strand, 1+k.IntN(9)), make([]int32, 1+k.IntN(200)), make([][3]int32, 1+k.IntN(9)), make([]*knot, 1+k.IntN(90)),
		}[k.IntN(5)]))
	}
	for _, run := range all {
		k.collect(run)
	}
	for _, run := range all {
		k.fill(run)
	}
	return root
}

type knotter struct {
	*rand.Rand
	sparseness int
	runs       map[reflect.Type][]reflect.Value // slices of all arrays, and of each field alone, by their elements' type
}

func (k *knotter) collect(run reflect.Value) {
	if k.runs == nil {
		k.runs = map[reflect.Type][]reflect.Value{}
	}
	t := run.Type().Elem()
	k.runs[t] = append(k.runs[t], run)
	for i := range run.Len() {
		switch v := run.Index(i); {
		case t.Kind() == reflect.Array:
			k.collect(v.Slice(0, v.Len()))
		case t.Kind() == reflect.Struct && !isLeaf(t):
			for j := range v.NumField() {
				k.collect(reflect.SliceAt(v.Field(j).Type(), v.Field(j).Addr().UnsafePointer(), 1))
			}
		}
	}
}

func isLeaf(t reflect.Type) bool {
	return t == reflect.TypeFor[time.Time]() || t == reflect.TypeFor[sync.Mutex]() || t.Kind() != reflect.Struct && t.Kind() != reflect.Array
}

// part returns a random part of a run of ts with at least n of them, if it finds one.
func (k *knotter) part(t reflect.Type, n int) (reflect.Value, bool) {
	runs := k.runs[t]
	if len(runs) == 0 || k.IntN(k.sparseness) > 0 {
		return reflect.Value{}, false
	}
	run := runs[k.IntN(len(runs))]
	if run.Len() < n {
		return run, false
	}
	from := k.IntN(run.Len() - n + 1)
	to := from + n + k.IntN(run.Len()-from-n+1)
	return run.Slice3(from, to, []int{to, run.Len(), to + k.IntN(run.Len()-to+1)}[k.IntN(3)]), true
}

func (k *knotter) fill(run reflect.Value) {
	for i := range run.Len() {
		k.set(run.Index(i))
	}
}

func (k *knotter) set(v reflect.Value) {
	switch v = open(v); v.Kind() {
	case reflect.Int32:
		v.SetInt(1 + k.Int64N(1<<30))
	case reflect.Bool:
		v.SetBool(k.IntN(2) == 0)
	case reflect.String:
		v.SetString(fmt.Sprint(k.Uint32()))
	case reflect.Array:
		k.fill(v)
	case reflect.Struct:
		if t, ok := v.Addr().Interface().(*time.Time); ok {
			*t = time.Unix(k.Int64N(1<<32), 0).UTC()
		}
		for i := 0; i < v.NumField() && !isLeaf(v.Type()); i++ {
			k.set(v.Field(i))
		}
	case reflect.Pointer:
		k.point(v)
	case reflect.Slice:
		if part, ok := k.part(v.Type().Elem(), 0); ok {
			v.Set(part)
		}
	case reflect.Interface:
		if k.IntN(k.sparseness) == 0 {
			held := reflect.New(heldByKnots[k.IntN(len(heldByKnots))]).Elem()
			k.set(held)
			v.Set(held)
		}
	case reflect.Map:
		index := map[*int32]slot{}
		for i := range k.IntN(3) {
			var key *int32
			s := slot{number: i}
			k.set(reflect.ValueOf(&key).Elem())
			k.set(reflect.ValueOf(&s.part).Elem())
			index[key] = s
		}
		v.Set(reflect.ValueOf(index))
	default:
	}
}

func (k *knotter) point(v reflect.Value) {
	t := v.Type().Elem()
	t = cmp.Or(map[reflect.Type]reflect.Type{reflect.TypeFor[twin](): reflect.TypeFor[knot](), reflect.TypeFor[tally](): reflect.TypeFor[int32]()}[t], t)
	switch {
	case t.Size() == 0:
		v.Set(reflect.New(t))
	case t.Kind() == reflect.Array:
		if part, ok := k.part(t.Elem(), t.Len()); ok {
			v.Set(part.Convert(v.Type()))
		}
	default:
		if part, ok := k.part(t, 1); ok {
			v.Set(part.Index(0).Addr().Convert(v.Type()))
		}
	}
}

// aliasing compares two values cell by cell, where a cell is a field or an element
// that has no parts. They alias alike if their cells pair up one to one.
type aliasing struct {
	there, back map[uintptr]uintptr
	kinds       map[uintptr]reflect.Kind // of the sender's cells
	todo        []couple
	slices      []couple
	clipped     bool // capacity may end before a cell that the value reaches
	shared      int  // cells that were reached again
}

// compare returns the first difference, or "".
func (a *aliasing) compare(want, got any) string {
	a.there, a.back, a.kinds = map[uintptr]uintptr{}, map[uintptr]uintptr{}, map[uintptr]reflect.Kind{}
	for a.todo = []couple{{reflect.ValueOf(want).Elem(), reflect.ValueOf(got).Elem()}}; len(a.todo) > 0; {
		c := a.todo[len(a.todo)-1]
		a.todo = a.todo[:len(a.todo)-1]
		if why := eachCell(c.want, c.got, a.cell); why != "" {
			return why
		}
	}
	for _, c := range a.slices {
		if why := a.capacity(c.want, c.got); why != "" {
			return why
		}
	}
	return ""
}

func eachCell(want, got reflect.Value, f func(want, got reflect.Value) string) (why string) {
	switch {
	case isLeaf(want.Type()):
		if why = f(open(want), open(got)); why != "" {
			return fmt.Sprintf("a %v: %s", want.Type(), why)
		}
	case want.Kind() == reflect.Array:
		for i := 0; i < want.Len() && why == ""; i++ {
			why = eachCell(want.Index(i), got.Index(i), f)
		}
	default:
		for i := 0; i < want.NumField() && why == ""; i++ {
			why = eachCell(want.Field(i), got.Field(i), f)
		}
	}
	return why
}

func (a *aliasing) cell(want, got reflect.Value) string {
	from, to := want.UnsafeAddr(), got.UnsafeAddr()
	switch known, met := a.there[from]; {
	case met && a.kinds[from] != want.Kind():
		return "its memory is also a " + a.kinds[from].String()
	case from == to, met && known != to, !met && a.back[to] != 0:
		return "it is shared differently"
	case met:
		a.shared++
		return ""
	}
	a.there[from], a.back[to], a.kinds[from] = to, from, want.Kind()
	switch k := want.Kind(); {
	case k != reflect.Pointer && k != reflect.Slice && k != reflect.Interface && k != reflect.Map:
		if fmt.Sprint(want) != fmt.Sprint(got) {
			return fmt.Sprintf("%v became %v", want, got)
		}
	case want.IsNil() != got.IsNil():
		return "only one is nil"
	case !want.IsNil():
		return a.follow(want, got)
	}
	return ""
}

func (a *aliasing) follow(want, got reflect.Value) string {
	switch k := want.Kind(); {
	case k == reflect.Pointer:
		a.todo = append(a.todo, couple{want.Elem(), got.Elem()})
	case k == reflect.Interface && want.Elem().Type() != got.Elem().Type(), k != reflect.Interface && want.Len() != got.Len():
		return "its type or length changed"
	case k == reflect.Interface:
		a.copies(want.Elem(), got.Elem())
	case k == reflect.Slice:
		a.slices = append(a.slices, couple{want, got})
		for i := range want.Len() {
			a.todo = append(a.todo, couple{want.Index(i), got.Index(i)})
		}
	default:
		wanted, arrived := entriesOf(want), entriesOf(got)
		for i := range wanted {
			a.copies(wanted[i].want, arrived[i].want)
			a.copies(wanted[i].got, arrived[i].got)
		}
	}
	return ""
}

// copies compares values that have no address. It keeps their copies alive, so
// that no other cell gets the same address.
func (a *aliasing) copies(want, got reflect.Value) {
	want, got = open(want), open(got)
	a.todo = append(a.todo, couple{want, got})
	a.slices = append(a.slices, couple{reflect.SliceAt(want.Type(), want.Addr().UnsafePointer(), 1), reflect.SliceAt(got.Type(), got.Addr().UnsafePointer(), 1)})
}

// entriesOf returns the keys and elements of a knot's index, in the order of their numbers.
func entriesOf(index reflect.Value) (entries []couple) {
	for key, elem := range index.Seq2() {
		entries = append(entries, couple{key, elem})
	}
	slices.SortFunc(entries, func(a, b couple) int { return cmp.Compare(a.got.Field(0).Int(), b.got.Field(0).Int()) })
	return entries
}

// capacity checks that an append writes to the same cells on both sides, and that
// no cell has arrived which the value does not reach.
func (a *aliasing) capacity(want, got reflect.Value) (why string) {
	if got.Cap() > want.Cap() {
		return "a capacity grew"
	}
	n := want.Len()
	want, got = want.Slice(0, want.Cap()), got.Slice(0, got.Cap())
	for i := n; i < want.Len() && why == ""; i++ {
		if i >= got.Len() {
			why = eachCell(want.Index(i), want.Index(i), func(want, _ reflect.Value) string {
				if a.there[want.UnsafeAddr()] != 0 && !a.clipped {
					return "an append no longer reaches it"
				}
				return ""
			})
			continue
		}
		why = eachCell(want.Index(i), got.Index(i), func(want, got reflect.Value) string {
			switch known := a.there[want.UnsafeAddr()]; {
			case known == 0 && (!got.IsZero() || a.back[got.UnsafeAddr()] != 0):
				return "spare capacity is not fresh and zero"
			case known != 0 && known != got.UnsafeAddr():
				return "an append reaches another"
			}
			return ""
		})
	}
	return why
}
