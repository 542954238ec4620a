package rma

import (
	"fmt"
	"reflect"
	"unsafe"
)

// View returns count values of type T that lie in a region from offset on. T must
// hold no pointer, slice, string, map, interface, channel or function, since a
// peer may write any bytes. The slice must not be used after the region's Close.
func View[T any](r *Region, offset, count int) ([]T, error) {
	t := reflect.TypeFor[T]()
	if path, found := pointerIn(t); found {
		return nil, fmt.Errorf("%w: %v%s; use numbers, arrays and structs of them", ErrPointers, t, path)
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	size := max(1, int(t.Size()))
	switch {
	case r.closed:
		return nil, ErrClosed
	case offset < 0 || offset > r.size || count < 0 || count > (r.size-offset)/size:
		return nil, fmt.Errorf("%w: %d values of %d bytes at offset %d of a region of %d", ErrOutOfRange, count, size, offset, r.size)
	case offset%t.Align() != 0:
		return nil, fmt.Errorf("%w: %v needs an offset that is a multiple of %d, not %d", ErrMisaligned, t, t.Align(), offset)
	case count == 0:
		return nil, nil
	}
	return unsafe.Slice((*T)(unsafe.Pointer(&r.Bytes()[offset])), count), nil
}

// pointerIn returns the path to the first part of t that is or has a pointer.
func pointerIn(t reflect.Type) (path string, found bool) {
	switch t.Kind() {
	case reflect.Array:
		path, found = pointerIn(t.Elem())
		return "[…]" + path, found && t.Len() > 0
	case reflect.Struct:
		for i := range t.NumField() {
			field := t.Field(i)
			if path, found = pointerIn(field.Type); found {
				return "." + field.Name + path, true
			}
		}
		return "", false
	case reflect.Pointer, reflect.UnsafePointer, reflect.Slice, reflect.String, reflect.Map, reflect.Interface, reflect.Chan, reflect.Func:
		return " is a " + t.Kind().String(), true
	default:
		return "", false
	}
}
