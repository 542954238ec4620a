package object_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"net/netip"
	"reflect"
	"strings"
	"time"
)

// node has a field of every form.
type node struct {
	ID     int64
	flag   bool
	small  uint16
	weight float64
	name   string
	next   *node
	kids   []*node
	inline []cell
	pair   [2]cell
	index  map[string]*node
	mixed  map[any]cell
	shape  shape
	other  any
	blob   []byte
	count  *int32
	leaves []*[3]int32
	rows   []row
	empty  *struct{}
	at     time.Time
	addr   netip.Addr
}

type cell struct {
	on   bool
	id   int64
	back *node
}

type row struct {
	key  string
	id   int64
	note string
	on   bool
}

type shape interface{ corners() int }

type (
	square struct{ side float32 }
	holder struct{ n *node } // lies in an interface's own word
	nested struct {
		inner any
		label string
	}
)

func (square) corners() int { return 4 }
func (holder) corners() int { return 1 }
func (*node) corners() int  { return 0 }

func init() {
	mustRegister[square]("square")
	mustRegister[holder]("holder")
	mustRegister[nested]("nested")
	mustRegister[*node]("node")
	mustRegister[[]*node]("nodes")
	mustRegister[map[string]*node]("index")
}

// newGraph returns up to n nodes with random sharing and cycles.
func newGraph(seed uint64, n int) *node {
	g := grower{Rand: rand.New(rand.NewPCG(seed, 1)), nodes: make([]*node, n)}
	for i := range g.nodes {
		g.nodes[i] = new(node)
	}
	for i, v := range g.nodes {
		g.fill(v)
		if i+1 < n && g.IntN(4) > 0 {
			v.next = g.nodes[i+1]
		}
	}
	return g.nodes[0]
}

type grower struct {
	*rand.Rand
	nodes []*node
}

func (g grower) pick() *node {
	if g.IntN(4) == 0 {
		return nil
	}
	return g.nodes[g.IntN(len(g.nodes))]
}

func (g grower) bytes() []byte {
	b := make([]byte, g.IntN(1<<g.IntN(6)<<(g.IntN(50)/49*11)))
	for i := range b {
		b[i] = byte(g.Uint32())
	}
	return b
}

func (g grower) cell() cell { return cell{on: g.IntN(2) == 0, id: g.Int64(), back: g.pick()} }

func (g grower) dynamic(v *node) any {
	switch g.IntN(9) {
	case 0:
		return g.pick()
	case 1:
		return nested{inner: g.dynamic(v), label: string(g.bytes())}
	case 2:
		return v.kids
	case 3:
		return v.index
	case 4:
		loop := []any{g.Int(), nil}
		loop[1] = loop
		return loop
	case 5:
		loop := map[string]any{"x": g.dynamic(v)}
		loop["self"] = loop
		return loop
	case 6:
		return holder{g.pick()}
	case 7:
		return math.Float64frombits(g.Uint64())
	}
	return nil
}

func (g grower) fill(v *node) {
	*v = node{
		ID: g.Int64(), flag: g.IntN(2) == 0, small: uint16(g.Uint32()), weight: math.Float64frombits(g.Uint64()),
		name: string(g.bytes()), next: g.pick(), pair: [2]cell{g.cell(), g.cell()}, blob: g.bytes(), count: pointerTo(g.Int32()),
		shape: []shape{nil, square{g.Float32()}, holder{g.pick()}, g.pick()}[g.IntN(4)],
		at:    time.Unix(g.Int64N(1<<34), g.Int64N(1e9)).In([]*time.Location{time.UTC, time.Local, time.FixedZone("X", g.IntN(9999))}[g.IntN(3)]),
		addr:  []netip.Addr{{}, netip.MustParseAddr("192.0.2.7"), netip.MustParseAddr("fe80::1%eth0"), netip.MustParseAddr("::ffff:192.0.2.7")}[g.IntN(4)],
	}
	if g.IntN(2) == 0 {
		v.kids, v.index, v.mixed, v.empty = []*node{}, map[string]*node{}, map[any]cell{}, &struct{}{}
		for range g.IntN(5) {
			v.kids, v.inline = append(v.kids, g.pick()), append(v.inline, g.cell())
			v.index[string(g.bytes())] = g.pick()
			v.mixed[[]any{g.Int(), nested{inner: nested{inner: g.Uint32()}, label: "k"}, nil}[g.IntN(3)]] = g.cell()
		}
	}
	if other := g.pick(); other != nil && g.IntN(2) == 0 {
		v.kids, v.index, v.blob, v.count = other.kids, other.index, other.blob, other.count
	}
	for i := range g.IntN(3) * g.IntN(1+g.IntN(20)/19*400) {
		v.leaves = append(v.leaves, &[3]int32{g.Int32(), g.Int32(), g.Int32()})
		if g.IntN(50) == 0 {
			v.leaves[i] = []*[3]int32{nil, v.leaves[g.IntN(i+1)]}[g.IntN(2)]
		}
	}
	for range g.IntN(3) * g.IntN(1+g.IntN(8)/7*40) {
		v.rows = append(v.rows, row{string(g.bytes()), g.Int64(), strings.Repeat("ab", g.IntN(18)), g.IntN(2) == 0})
	}
	v.other = g.dynamic(v)
}

// difference returns where two values differ, in their contents or in what they
// share, or "". It also requires that they have no memory in common.
func difference[T any](want, got T) string {
	m := matcher{there: map[identity]identity{}, back: map[identity]identity{}}
	m.todo = []couple{{reflect.ValueOf(&want).Elem(), reflect.ValueOf(&got).Elem()}}
	for len(m.todo) > 0 {
		c := m.todo[len(m.todo)-1]
		m.todo = m.todo[:len(m.todo)-1]
		if why := m.match(c.want, c.got); why != "" {
			return fmt.Sprintf("a %v: %s", c.want.Type(), why)
		}
	}
	return ""
}

type (
	couple   struct{ want, got reflect.Value }
	identity struct {
		typ    reflect.Type
		at     uintptr
		length int
	}
	matcher struct {
		there, back map[identity]identity
		todo        []couple
	}
)

// open returns a copy of v that can be looked into.
func open(v reflect.Value) reflect.Value {
	if v.CanAddr() {
		return reflect.NewAt(v.Type(), v.Addr().UnsafePointer()).Elem()
	}
	c := reflect.New(v.Type()).Elem()
	c.Set(v)
	return c
}

func (m *matcher) match(want, got reflect.Value) string {
	want, got = open(want), open(got)
	if want.Type() != got.Type() {
		return "became a " + got.Type().String()
	}
	same := true
	switch k := want.Kind(); {
	case want.Type() == reflect.TypeFor[time.Time]():
		same = fmt.Sprint(want) == fmt.Sprint(got)
	case want.Type() == reflect.TypeFor[netip.Addr]():
		same = want.Equal(got)
	case k == reflect.Struct:
		for i := range want.NumField() {
			m.todo = append(m.todo, couple{want.Field(i), got.Field(i)})
		}
	case k == reflect.Array:
		m.elements(want, got)
	case k == reflect.Interface || k == reflect.Pointer || k == reflect.Slice || k == reflect.Map:
		if same = want.IsNil() == got.IsNil(); same && !want.IsNil() {
			return m.follow(want, got)
		}
	case want.CanFloat():
		same = math.Float64bits(want.Float()) == math.Float64bits(got.Float())
	default:
		same = want.Equal(got)
	}
	if !same {
		return strings.ToValidUTF8(fmt.Sprintf("%.40v became %.40v", want, got), "?")
	}
	return ""
}

func (m *matcher) elements(want, got reflect.Value) {
	for i := range want.Len() {
		m.todo = append(m.todo, couple{want.Index(i), got.Index(i)})
	}
}

func (m *matcher) follow(want, got reflect.Value) string {
	k := want.Kind()
	if k == reflect.Interface {
		return m.match(want.Elem(), got.Elem())
	}
	a, b := identity{typ: want.Type(), at: want.Pointer()}, identity{typ: got.Type(), at: got.Pointer()}
	if k != reflect.Pointer {
		if a.length, b.length = want.Len(), got.Len(); a.length != b.length {
			return "its length changed"
		}
	}
	if k == reflect.Slice && a.length == 0 || k == reflect.Pointer && want.Type().Elem().Size() == 0 {
		return ""
	}
	switch known, met := m.there[a]; {
	case a == b:
		return "it is the sender's own"
	case met && known != b, !met && m.back[b] != identity{}:
		return "it is shared differently"
	case met:
		return ""
	}
	m.there[a], m.back[b] = b, a
	switch {
	case k == reflect.Pointer:
		m.todo = append(m.todo, couple{want.Elem(), got.Elem()})
	case k == reflect.Map:
		for key, elem := range want.Seq2() {
			if !got.MapIndex(key).IsValid() {
				return fmt.Sprintf("it lost the key %v", key)
			}
			m.todo = append(m.todo, couple{elem, got.MapIndex(key)})
		}
	case want.Type().Elem().Kind() != reflect.Uint8:
		m.elements(want, got)
	case string(want.Bytes()) != string(got.Bytes()):
		return "its bytes changed"
	}
	return ""
}
