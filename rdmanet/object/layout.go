package object

import (
	"fmt"
	"hash/crc32"
	"reflect"
	"strings"
	"sync"
)

// layout is what arenas need to know of a type.
type layout struct {
	plan        *plan
	label       label    // of one value
	bools       []uint32 // the offset of each
	description *description
	preamble    []byte // of a stream
	trailer     []byte // of a sealed arena
}

func (of *layout) tag() typeTag { return typeTag(of.label >> 32) }

var layouts sync.Map // by reflect.Type

func layoutOf(t reflect.Type) (*layout, error) {
	if known, ok := layouts.Load(t); ok {
		of, _ := known.(*layout)
		return of, nil
	}
	if err := fitsArena(t, t.String(), map[reflect.Type]bool{}); err != nil {
		return nil, err
	}
	of := &layout{description: (&catalog{inArena: true}).describe(t)}
	var err error
	if of.plan, err = planOf(t); err != nil {
		return nil, err
	}
	if of.preamble, err = preamble(arenaStream, of.description); err != nil {
		return nil, err
	}
	if of.trailer, err = preamble(sealedArena, of.description); err != nil {
		return nil, err
	}
	// The top bit keeps it from zero, from stringTag, and from most data.
	of.label = labelOf(typeTag(crc32.ChecksumIEEE(of.trailer[preambleSize:]))|1<<31, uint32(t.Size()))
	for _, s := range of.plan.bools {
		for i := range s.count {
			of.bools = append(of.bools, uint32(s.offset+i*s.stride))
		}
	}
	layouts.Store(t, of)
	return of, nil
}

// arenaReferenceOf returns what a Ref, a Slice or a String refers to, and otherwise nil.
func arenaReferenceOf(t reflect.Type) (name string, target reflect.Type) {
	if t.Kind() != reflect.Struct || t.PkgPath() != reflect.TypeFor[String]().PkgPath() {
		return "", nil
	}
	name, _, _ = strings.Cut(t.Name(), "[")
	r, ok := reflect.Zero(t).Interface().(interface{ target() reflect.Type })
	if !ok {
		return "", nil
	}
	return "object." + name, r.target()
}

// fitsArena returns why t, or a type that it refers to, cannot lie in an arena.
func fitsArena(t reflect.Type, path string, checked map[reflect.Type]bool) error {
	if checked[t] {
		return nil
	}
	checked[t] = true
	if _, target := arenaReferenceOf(t); target != nil {
		return fitsArena(target, path, checked)
	}
	switch f, whole := formOf(t); {
	case whole && (f != formFlat && f != formLock && f != formZero || refusal(t) != ""):
		return fmt.Errorf("%w in an arena: %s is a %v; use numbers, object.Ref, object.Slice and object.String", ErrUnsupported, path, t)
	case t.Size() > maxArena:
		return fmt.Errorf("%w in an arena: %s is larger than one", ErrUnsupported, path)
	case t.Kind() == reflect.Array && t.Len() > 0:
		return fitsArena(t.Elem(), path+"[]", checked)
	case t.Kind() == reflect.Struct:
		for i := range t.NumField() {
			field := t.Field(i)
			if err := fitsArena(field.Type, path+"."+field.Name, checked); err != nil {
				return err
			}
		}
	}
	return nil
}
