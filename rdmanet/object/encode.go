package object

import (
	"fmt"
	"reflect"
	"slices"
	"unsafe"
)

// encoder walks values into a stream.
type encoder struct {
	out     output
	catalog catalog
	defined []*concrete
	tags    map[unsafe.Pointer]int // places in defined, by an interface's first word
	spent   cost                   // by earlier values
	scratch [16]byte
	fetched byte // keeps the compiler from dropping loads that only fill the cache

	// Of the present value.
	tree        bool
	cost, limit cost
	seen        perPlan[seen]
	backlog     backlog
	zones       map[zone]bool
}

// charge comes before the marker, tag or length of what it is for, so that the
// value can be withdrawn there.
func (e *encoder) charge(c cost) {
	if e.cost+c > e.limit {
		e.tooLarge()
	}
	e.cost += c
}

func (e *encoder) tooLarge() {
	hint := ""
	if e.tree {
		hint = "; with Tree set, a cycle does that too"
	}
	fail(fmt.Errorf("%w: the value takes over %d bytes; raise MaxSize on both sides, or send it in parts%s", ErrTooLarge, e.limit, hint))
}

// finish ends a value, or one that was withdrawn.
func (e *encoder) finish() {
	e.spent += e.cost
	filler := max(0, bytesFor(e.spent)-e.out.written())
	e.out.number(uint64(filler))
	for range filler {
		e.out.byte(0)
	}
	e.out.flush()
}

// forget lets go of the present value.
func (e *encoder) forget() {
	e.cost, e.zones = 0, nil
	e.backlog.reset()
	for _, s := range e.seen.all {
		s.reset()
	}
}

func (e *encoder) values(p *plan, at unsafe.Pointer, n int, l level) {
	switch {
	case p.dense:
		e.out.bytes(bytesAt(at, n*p.size))
	case p.pointsToLeaf() && l.depth < maxDepth:
		e.leaves(p, unsafe.Slice((*unsafe.Pointer)(at), n), l)
	case len(p.steps) > 0:
		e.steps(p, at, n, l)
	}
}

func (e *encoder) steps(p *plan, at unsafe.Pointer, n int, l level) {
	for i := range n {
		for j := range p.steps {
			s := &p.steps[j]
			switch part := unsafe.Add(at, i*p.size+s.offset); s.form {
			case formFlat:
				if !e.out.short(part, s.count) {
					e.out.bytes(bytesAt(part, s.count))
				}
			case formArray:
				e.values(s.plan, part, s.count, l)
			case formString:
				e.shortString(*(*string)(part))
			case formPointer:
				e.pointer(s.plan, *(*unsafe.Pointer)(part), l)
			case formSlice:
				e.slice(s.plan, *(*sliceWords)(part), l)
			case formMap:
				e.table(s.plan, part, l)
			case formInterface:
				e.dynamic(s.plan, part, l)
			case formTime:
				e.time(part)
			case formAddr:
				e.addr(part)
			}
		}
	}
}

func (e *encoder) string(s string) {
	e.charge(cost(len(s)))
	e.text(s)
}

// text writes a string that need not be part of the value.
func (e *encoder) text(s string) {
	e.out.number(uint64(len(s)) + 1)
	e.out.bytes(unsafe.Slice(unsafe.StringData(s), len(s)))
}

// isNew writes a reference's marker, and reports whether its referent must follow.
func (e *encoder) isNew(p *plan, at unsafe.Pointer, n int, c cost) bool {
	if at == nil {
		e.out.mark(markNil)
		return false
	}
	if !e.tree {
		if number, repeated := e.seen.of(p).find(uintptr(at), n); repeated {
			e.repeat(number)
			return false
		}
	}
	e.charge(c)
	e.out.markNew()
	return true
}

func (e *encoder) repeat(number uint32) {
	e.out.mark(markRepeat)
	e.out.number(uint64(number))
}

func (e *encoder) pointer(p *plan, at unsafe.Pointer, l level) {
	switch {
	case !e.isNew(p, at, 0, p.pointerCost()):
	case l.depth < maxDepth:
		e.values(p.elem, at, 1, level{depth: l.depth + 1})
	default:
		e.follow(referent{plan: p.elem, at: at, n: 1}, l)
	}
}

func (e *encoder) slice(p *plan, s sliceWords, l level) {
	if e.isNew(p, s.data, s.len, p.sliceCost(uint64(s.len))) {
		e.out.number(uint64(s.len))
		e.follow(referent{plan: p.elem, at: s.data, n: s.len}, l)
	}
}

func (e *encoder) table(p *plan, slot unsafe.Pointer, l level) {
	at, n := *(*unsafe.Pointer)(slot), reflect.NewAt(p.typ, slot).Elem().Len()
	if e.isNew(p, at, 0, p.mapCost(uint64(n))) {
		e.out.number(uint64(n))
		e.follow(referent{plan: p, at: at, n: n, isMap: true}, l)
	}
}

func (e *encoder) follow(r referent, l level) {
	if l.depth < maxDepth {
		e.visit(r, level{depth: l.depth + 1})
	} else {
		e.backlog.next = append(e.backlog.next, r)
	}
}

func (e *encoder) visit(r referent, l level) {
	switch {
	case r.n == 0:
	case r.isMap:
		e.entries(r.plan, r.at, l)
	default:
		e.values(r.plan, r.at, r.n, l)
	}
}

func (e *encoder) entries(p *plan, at unsafe.Pointer, l level) {
	key, elem := reflect.New(p.typ.Key()), reflect.New(p.typ.Elem())
	for i := reflect.NewAt(p.typ, unsafe.Pointer(&at)).Elem().MapRange(); i.Next(); {
		key.Elem().SetIterKey(i)
		elem.Elem().SetIterValue(i)
		e.values(p.key, key.UnsafePointer(), 1, level{depth: l.depth, inKey: true})
		e.values(p.elem, elem.UnsafePointer(), 1, l)
	}
}

func (e *encoder) dynamic(p *plan, slot unsafe.Pointer, l level) {
	words := (*interfaceWords)(slot)
	if words.typ == nil {
		e.out.number(tagNil)
		return
	}
	if l.inKey && l.depth >= maxKeyDepth {
		fail(fmt.Errorf("%w: the interfaces in a map's key nest over %d deep; use a simpler key", ErrTooLarge, maxKeyDepth-maxDepth))
	}
	switch c := e.tag(p, slot); {
	case c.direct:
		e.values(c.plan, unsafe.Pointer(&words.data), 1, l)
	case l.inKey:
		e.values(c.plan, words.data, 1, level{depth: l.depth + 1, inKey: true})
	default:
		e.follow(referent{plan: c.plan, at: words.data, n: 1}, l)
	}
}

func (c *concrete) cost() cost {
	if c.direct {
		return 0
	}
	return cost(c.plan.size) + referentCost
}

// tag writes which type an interface holds.
func (e *encoder) tag(p *plan, slot unsafe.Pointer) *concrete {
	word := (*interfaceWords)(slot).typ
	i, known := e.tags[word]
	if !known {
		t := reflect.NewAt(p.typ, slot).Elem().Elem().Type()
		c := registry().find(t)
		if c == nil {
			if _, err := planOf(t); err != nil {
				fail(fmt.Errorf("a value of type %v: %w", p.typ, err))
			}
			fail(fmt.Errorf("%w: %v, as %v; give it to object.Register on both sides, or if it is not exported, send its text or a type of your own", ErrUnregistered, t, p.typ))
		}
		if i = slices.Index(e.defined, c); i < 0 {
			e.charge(c.cost())
			e.out.number(tagDefine)
			e.text(c.name)
			e.text(e.catalog.describe(t).text())
			e.defined = append(e.defined, c)
			return c
		}
		e.tags[word] = i
	}
	e.charge(e.defined[i].cost())
	e.out.number(uint64(tagFirst + i))
	return e.defined[i]
}
