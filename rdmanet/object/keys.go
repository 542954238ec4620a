package object

import (
	"fmt"
	"reflect"
	"time"
	"unsafe"
)

// mayMerge reports whether two values that differ could be equal once they have
// arrived. It needs the plans of what p refers to.
func (p *plan) mayMerge() bool {
	for _, s := range p.steps {
		switch s.form {
		case formTime, formLocation, formInterface, formLock:
			return true
		case formPointer:
			if s.plan.elem.size == 0 {
				return true
			}
		case formArray:
			if s.plan.mayMerge() {
				return true
			}
		default:
		}
	}
	return false
}

// keyCheck finds two keys of one map that would arrive as one.
type keyCheck struct {
	encoder *encoder
	table   reflect.Value
	changed map[any]bool // the keys that travel has changed, as they arrive
	zones   map[zone]*time.Location
}

// merges reports whether a key would arrive as another does. It is given a pointer
// to a copy of the key, and leaves there one that is sent as the same bytes.
func (k *keyCheck) merges(p *plan, key reflect.Value) bool {
	if !k.arrive(p, key.UnsafePointer(), 1) {
		return false
	}
	if k.changed == nil {
		k.changed = make(map[any]bool, k.table.Len())
	}
	before := len(k.changed)
	k.changed[key.Elem().Interface()] = true
	return len(k.changed) == before || k.table.MapIndex(key.Elem()).IsValid()
}

// arrive takes from n values what travel would, and reports whether that is anything.
func (k *keyCheck) arrive(p *plan, at unsafe.Pointer, n int) (changed bool) {
	for i := range n {
		for _, s := range p.steps {
			if k.arrivePart(s, unsafe.Add(at, i*p.size+s.offset)) {
				changed = true
			}
		}
	}
	return changed
}

func (k *keyCheck) arrivePart(s step, part unsafe.Pointer) bool {
	switch s.form {
	case formArray:
		return k.arrive(s.plan, part, s.count)
	case formTime:
		t := (*time.Time)(part)
		return replace(t, t.In(k.location(t.Location())).Round(0))
	case formLocation:
		l := (**time.Location)(part)
		return replace(l, k.location(*l))
	case formPointer:
		to := (*unsafe.Pointer)(part)
		return *to != nil && s.plan.elem.size == 0 && replace(to, unsafe.Pointer(&nowhere))
	case formLock:
		held := !s.plan.isZero(part)
		clear(bytesAt(part, s.count))
		return held
	case formInterface:
		return k.arriveHeld(s.plan, (*interfaceWords)(part))
	default:
		return false
	}
}

func (k *keyCheck) arriveHeld(p *plan, words *interfaceWords) bool {
	if words.typ == nil {
		return false
	}
	c := k.encoder.held(p, unsafe.Pointer(words))
	switch {
	case !c.mayMerge:
		return false
	case c.direct:
		return k.arrive(c.plan, unsafe.Pointer(&words.data), 1)
	}
	private := reflect.New(c.typ)
	private.Elem().Set(reflect.NewAt(c.typ, words.data).Elem())
	words.data = private.UnsafePointer()
	return k.arrive(c.plan, words.data, 1)
}

func replace[T comparable](at *T, with T) (changed bool) {
	changed, *at = *at != with, with
	return changed
}

// location returns the first location that was met with the same meaning.
func (k *keyCheck) location(l *time.Location) *time.Location {
	if l == nil || l == time.UTC {
		return l
	}
	z, _ := k.encoder.zones.reader.zoneOf(l)
	if k.zones == nil {
		k.zones = map[zone]*time.Location{}
	}
	if k.zones[z] == nil {
		k.zones[z] = l
	}
	return k.zones[z]
}

func (e *encoder) refuseKeys(p *plan, at unsafe.Pointer) {
	e.refuse(ErrUnsupported, p, unsafe.Pointer(&at), fmt.Sprintf("has two keys of type %v that would arrive as one: they differ only in a time's monotonic reading, "+
		"in which copy of a zone they have, in a lock, or in a pointer to something without a size; make keys of times with Round(0) and UTC, or use another key", p.typ.Key()))
}
