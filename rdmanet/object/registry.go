package object

import (
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"sync"
	"time"
	"unsafe"
)

// maxName is the longest name of a registered type.
const maxName = 255

// concrete is a type that an interface may hold.
type concrete struct {
	name string
	typ  reflect.Type
	plan *plan
	// direct says that an interface's second word is the value, not a pointer to it.
	direct   bool
	mayMerge bool
}

type typeRegistry struct {
	mu     sync.RWMutex
	byName map[string]*concrete
	byType map[reflect.Type]*concrete
}

var registry = sync.OnceValue(func() *typeRegistry {
	r := &typeRegistry{byName: map[string]*concrete{}, byType: map[reflect.Type]*concrete{}}
	for _, v := range []any{
		false, "", 0, int8(0), int16(0), int32(0), int64(0), uint(0), uint8(0), uint16(0), uint32(0), uint64(0), uintptr(0),
		float32(0), 0.0, complex64(0), 0i, time.Time{}, time.Duration(0), netip.Addr{},
		[]byte{}, []string{}, []int{}, []int64{}, []float64{}, []any{}, map[string]any{}, map[string]string{},
	} {
		// Names that start with a space are the package's own.
		_ = r.add(reflect.TypeOf(v), fmt.Sprintf(" %T", v))
	}
	return r
})

// Register lets interfaces carry values of type T. Both sides register T under
// the same name, before it is first sent. T and *T are different types.
//
// Registered already are bool, string and the number types, time.Time,
// time.Duration, netip.Addr, slices of byte, string, int, int64, float64 and any,
// and maps from string to string and to any. They keep their names.
func Register[T any](name string) error {
	t := reflect.TypeFor[T]()
	switch {
	case t.Kind() == reflect.Interface:
		return fmt.Errorf("%w: %v is an interface; register the types that it holds", ErrUnsupported, t)
	case name == "" || name[0] == ' ' || len(name) > maxName:
		return fmt.Errorf("object: registering %v: want a name of 1 to %d bytes that does not start with a space, not %q", t, maxName, name)
	}
	return registry().add(t, name)
}

var errTaken = errors.New("a name and a type are registered only with each other")

func (r *typeRegistry) add(t reflect.Type, name string) error {
	p, err := planOf(t)
	if err != nil {
		return err
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if c := r.byName[name]; c != nil && c.typ != t {
		return fmt.Errorf("object: registering %v: %q is the name of %v: %w", t, name, c.typ, errTaken)
	}
	if c := r.byType[t]; c != nil {
		if c.name != name && c.name[0] != ' ' {
			return fmt.Errorf("object: registering %v as %q: it is %q: %w", t, name, c.name, errTaken)
		}
		return nil
	}
	zero := reflect.Zero(t).Interface()
	c := &concrete{name: name, typ: t, plan: p, direct: (*interfaceWords)(unsafe.Pointer(&zero)).data == nil, mayMerge: p.mayMerge()}
	r.byName[name], r.byType[t] = c, c
	return nil
}

func (r *typeRegistry) named(name string) *concrete {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.byName[name]
}

func (r *typeRegistry) find(t reflect.Type) *concrete {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return r.byType[t]
}
