package object

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"unsafe"
)

// survey walks a value without sending it. The sender takes one only of a value
// whose referents overlap, to lay them out, or of one that it refuses, to name the field.
type survey struct {
	name   string // of the root's type
	visits []visit
	held   []*concrete                  // the types that interfaces hold
	types  map[unsafe.Pointer]*concrete // by an interface's first word; nil if not registered
	seen   perPlan[seen]                // pointers, maps and what interfaces hold
	walked map[stretch]progress         // through the elements of slices

	wanted *plan  // if not nil, the walk ends at a part with this plan
	bytes  string // and these bytes,
	found  string // whose path this is
}

// visit is len values that the walk has reached.
type visit struct {
	via      *plan // of the reference that leads to them, or nil for the root
	plan     *plan
	at       unsafe.Pointer
	len, cap int
	from     position // of the reference
	keys     bool     // they are copies of a map's keys, not of its elements
}

// position is a byte of a visit.
type position struct{ visit, offset int }

// stretch is 64 places in a row for values of one type.
type stretch struct {
	plan         *plan
	phase, index uintptr
}

type progress struct {
	places uint64 // a bit for each that has been walked
	// until is a place up to which all have been walked, from the stretch's first on.
	// It keeps many long slices of one array from taking quadratic time.
	until uintptr
}

// run visits the root and all that it reaches, nearest first.
func (s *survey) run(p *plan, root unsafe.Pointer) {
	s.types, s.walked = map[unsafe.Pointer]*concrete{}, map[stretch]progress{}
	s.visits = []visit{{plan: p, at: root, len: 1}}
	for i := 0; i < len(s.visits) && s.found == ""; i++ {
		switch v := s.visits[i]; {
		case v.plan.plain():
		case v.reachedBy(formSlice):
			s.elements(i)
		default:
			s.values(v.plan, v.at, v.len, position{visit: i})
		}
	}
}

func (v *visit) reachedBy(f form) bool { return v.via != nil && v.via.steps[0].form == f }

// elements walks those of a slice's elements that no other slice has covered.
func (s *survey) elements(index int) {
	v := s.visits[index]
	size := uintptr(v.plan.size)
	first := uintptr(v.at) / size
	for place, end := first, first+uintptr(v.len); place < end; {
		key := stretch{v.plan, uintptr(v.at) % size, place / 64}
		done := s.walked[key]
		next := max(done.until, min(end, (key.index+1)*64))
		for ; place < next && place >= done.until; place++ {
			if bit := uint64(1) << (place % 64); done.places&bit == 0 {
				done.places |= bit
				offset := int((place - first) * size)
				s.values(v.plan, unsafe.Add(v.at, offset), 1, position{index, offset})
			}
		}
		if done.places == math.MaxUint64 {
			done.until = max(next, end)
		}
		s.walked[key], place = done, next
	}
}

func (s *survey) values(p *plan, at unsafe.Pointer, n int, start position) {
	for i := range n {
		for _, step := range p.steps {
			offset := i*p.size + step.offset
			part, here := unsafe.Add(at, offset), position{start.visit, start.offset + offset}
			if step.form == formFlat {
				continue
			}
			if step.plan == s.wanted && s.found == "" && step.form != formArray && string(bytesAt(part, step.count)) == s.bytes {
				s.found = s.path(here)
			}
			s.part(step, part, here)
		}
	}
}

func (s *survey) part(step step, at unsafe.Pointer, here position) {
	switch p := step.plan; step.form {
	case formArray:
		if !p.plain() {
			s.values(p, at, step.count, here)
		}
	case formPointer:
		if to := *(*unsafe.Pointer)(at); s.first(p, to, 0) {
			s.add(visit{via: p, plan: p.elem, at: to, len: 1, cap: 1, from: here})
		}
	case formSlice:
		if w := (*sliceWords)(at); w.cap > 0 {
			s.add(visit{via: p, plan: p.elem, at: w.data, len: w.len, cap: w.cap, from: here})
		}
	case formMap:
		if s.first(p, *(*unsafe.Pointer)(at), 0) {
			s.entries(p, at, here)
		}
	case formInterface:
		s.dynamic(p, at, here)
	default:
	}
}

func (s *survey) add(v visit) {
	if len(s.visits) == cap(s.visits) {
		s.visits = slices.Grow(s.visits, len(s.visits))
	}
	s.visits = append(s.visits, v)
}

// first reports whether at is not nil, and is met for the first time with this plan and mark.
func (s *survey) first(p *plan, at unsafe.Pointer, mark extent) bool {
	table := s.seen.of(p)
	if _, found := table.find(uintptr(at), mark); found || at == nil {
		return false
	}
	table.add(uintptr(at), mark)
	return true
}

func (s *survey) entries(p *plan, slot unsafe.Pointer, here position) {
	m := reflect.NewAt(p.typ, slot).Elem()
	column := func(of *plan, t reflect.Type, keys bool, set func(reflect.Value, *reflect.MapIter)) {
		if m.Len() == 0 || of.plain() {
			return
		}
		copies := reflect.MakeSlice(reflect.SliceOf(t), m.Len(), m.Len())
		for i, entry := 0, m.MapRange(); entry.Next(); i++ {
			set(copies.Index(i), entry)
		}
		s.add(visit{via: p, plan: of, at: copies.UnsafePointer(), len: m.Len(), from: here, keys: keys})
	}
	column(p.key, p.typ.Key(), true, reflect.Value.SetIterKey)
	column(p.elem, p.typ.Elem(), false, reflect.Value.SetIterValue)
}

func (s *survey) dynamic(p *plan, slot unsafe.Pointer, here position) {
	words := (*interfaceWords)(slot)
	if words.typ == nil {
		return
	}
	c, known := s.types[words.typ]
	if !known {
		c = registry().find(heldType(p, slot))
		if s.types[words.typ] = c; c != nil {
			s.held = append(s.held, c)
		}
	}
	switch {
	case c == nil || c.plan.plain():
	case c.direct:
		s.add(visit{via: p, plan: c.plan, at: unsafe.Pointer(&words.data), len: 1, from: here})
	case s.first(c.plan, words.data, 0), s.first(c.plan, words.data, 1):
		// It is sent for each interface that has it. A second visit shows that its slices are shared.
		s.add(visit{via: p, plan: c.plan, at: words.data, len: 1, from: here})
	}
}

// path names a position as Go would select it, without the middle of a long way.
func (s *survey) path(at position) string {
	var parts []string
	for {
		v := s.visits[at.visit]
		part := v.plan.pathTo(at.offset % v.plan.size)
		switch {
		case v.reachedBy(formSlice):
			part = fmt.Sprintf("[%d]%s", at.offset/v.plan.size, part)
		case v.keys:
			part = "[key]" + part
		case v.reachedBy(formMap):
			part = "[]" + part
		case v.reachedBy(formInterface):
			part = fmt.Sprintf(".(%v)%s", v.plan.typ, part)
		}
		if parts, at = append(parts, part), v.from; v.via == nil {
			break
		}
	}
	slices.Reverse(parts)
	const kept = 8 // at each end
	if len(parts) > 2*kept {
		parts = slices.Replace(parts, kept, len(parts)-kept, " … ")
	}
	return s.name + strings.Join(parts, "")
}

// pathTo names the field or element at an offset.
func (p *plan) pathTo(offset int) string {
	if p.item != nil {
		return fmt.Sprintf("[%d]%s", offset/p.item.size, p.item.pathTo(offset%p.item.size))
	}
	if f := p.fieldAt(offset); f != nil {
		return "." + f.name + f.plan.pathTo(offset-f.offset)
	}
	return ""
}

// refuse fails with the path to a part of the present value. The part is known by
// its bytes, since the walk sees only copies of what maps hold.
func (e *encoder) refuse(kind error, p *plan, part unsafe.Pointer, why string) {
	s := survey{name: e.name, wanted: p, bytes: string(bytesAt(part, p.size))}
	if s.run(e.plan, e.root); s.found == "" {
		s.found = "a part of " + e.name
	}
	fail(fmt.Errorf("%w: %s %s", kind, s.found, why))
}
