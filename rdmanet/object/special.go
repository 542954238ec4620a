package object

import (
	"fmt"
	"hash/maphash"
	"net/netip"
	"os"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"time"
	"unsafe"
)

// The types here hold things that belong to their process, so a copy of their bits
// would be wrong. Each travels by its meaning, or is refused. A struct is known by
// what it converts to, which covers the types that are declared as it.

func is[T any](t reflect.Type) bool {
	return t.Kind() == reflect.Struct && t.ConvertibleTo(reflect.TypeFor[T]())
}

// home returns the package that declared a struct's fields, if the last is not exported.
func home(t reflect.Type) string {
	if t.Kind() != reflect.Struct || t.NumField() == 0 {
		return ""
	}
	return t.Field(t.NumField() - 1).PkgPath
}

// specialForm returns the form of a type that does not travel as its kind does.
func specialForm(t reflect.Type) (f form, special bool) {
	switch {
	case is[time.Time](t):
		return formTime, true
	case t.Kind() == reflect.Pointer && t.Elem() == reflect.TypeFor[time.Location]():
		return formLocation, true
	case is[netip.Addr](t):
		return formAddr, true
	case is[sync.Mutex](t), is[sync.RWMutex](t):
		return formLock, true
	case whyOnlyZero(t) != "":
		return formZero, true
	}
	return formFlat, false
}

// whyOnlyZero returns the cause and the remedy for a type of which only the zero value travels.
func whyOnlyZero(t reflect.Type) string {
	switch name := t.PkgPath() + "." + t.Name(); {
	case is[sync.WaitGroup](t):
		return "that counts goroutines of this process; wait for them first"
	case is[maphash.Seed](t), is[maphash.Hash](t):
		return "whose hashes hold only in this process; send the data, and hash it again"
	case name == "runtime/cgo.Handle", name == "syscall.Handle", name == "golang.org/x/sys/windows.Handle",
		name == "reflect.SliceHeader", name == "reflect.StringHeader":
		return "that means nothing in another process; send what it stands for"
	}
	return ""
}

// refusal returns the remedy for a type that cannot travel.
func refusal(t reflect.Type) string {
	switch k, from := t.Kind(), home(t); {
	case k == reflect.Func, k == reflect.Chan, k == reflect.UnsafePointer:
		return "keep it out of the type that is sent"
	case k == reflect.Struct && t.PkgPath() == "runtime", from == "runtime", from == "internal/poll", // with handles in integers
		is[os.File](t), is[os.Root](t), is[os.Process](t), is[sync.Cond](t), is[sync.Pool](t), is[time.Timer](t), is[time.Ticker](t):
		return "it means nothing in another process, so keep it out of the type that is sent"
	case is[time.Location](t):
		return "send a *time.Location"
	case is[sync.Map](t):
		return "send its entries in a map"
	case from == "unique", from == "weak", is[reflect.Value](t):
		return "send its value"
	case from == "google.golang.org/protobuf/internal/impl":
		return "send the bytes from proto.Marshal"
	}
	return ""
}

// fieldsOf returns the fields of a struct that travel.
func fieldsOf(t reflect.Type) (fields []reflect.StructField) {
	for i := range t.NumField() {
		switch f := t.Field(i); {
		case f.Name == "_":
		case f.Name == "addr" && is[strings.Builder](t):
			// A builder without its own address takes it at the next write.
		case f.PkgPath == "sync/atomic" && f.Type.Kind() == reflect.UnsafePointer && t.Field(0).Type.Kind() == reflect.Array:
			f.Type = t.Field(0).Type.Elem() // an atomic.Pointer[T] starts with a [0]*T
			fields = append(fields, f)
		default:
			fields = append(fields, f)
		}
	}
	return fields
}

func (p *plan) isZero(at unsafe.Pointer) bool { return reflect.NewAt(p.typ, at).Elem().IsZero() }

func (e *encoder) zero(p *plan, at unsafe.Pointer) {
	if !p.isZero(at) {
		e.refuse(ErrUnsupported, p, at, fmt.Sprintf("is a %v %s", p.typ, whyOnlyZero(p.typ)))
	}
	e.out.byte(goesOn)
}

// matchedByEquality reports whether t is an error that errors.Is can only compare with ==.
func matchedByEquality(t reflect.Type) bool {
	return t.Comparable() && t.Implements(reflect.TypeFor[error]()) && !t.Implements(reflect.TypeFor[interface{ Is(error) bool }]())
}

// addressesIn returns the offsets of the pointers that == compares in a value of type t.
func addressesIn(t reflect.Type) (offsets []uintptr) {
	switch _, special := specialForm(t); {
	case special:
	case t.Kind() == reflect.Pointer && t.Elem().Size() > 0:
		return []uintptr{0}
	case t.Kind() == reflect.Struct:
		for _, f := range fieldsOf(t) {
			for _, offset := range addressesIn(f.Type) {
				offsets = append(offsets, f.Offset+offset)
			}
		}
	}
	return offsets
}

// checkIdentity refuses a struct error that is known by the address of a package's variable.
func (e *encoder) checkIdentity(p *plan, c *concrete, words *interfaceWords) {
	value := words.data
	if c.direct {
		value = unsafe.Pointer(&words.data)
	}
	for _, offset := range c.plan.identity {
		if at := *(*unsafe.Pointer)(unsafe.Add(value, offset)); at != nil && isStatic(at) {
			e.refuseSentinel(p, unsafe.Pointer(words), c.typ)
		}
	}
}

// isStatic reports whether the linker has allocated at, as it does for a package's
// variables. Those are never freed, so the runtime attaches no cleanup to them.
func isStatic(at unsafe.Pointer) bool {
	defer func() { _ = recover() }() // AddCleanup panics on memory that is not Go's
	cleanup := runtime.AddCleanup((*byte)(at), func(struct{}) {}, struct{}{})
	cleanup.Stop()
	return cleanup == runtime.Cleanup{}
}

func (e *encoder) refuseSentinel(p *plan, value unsafe.Pointer, t reflect.Type) {
	e.refuse(ErrUnsupported, p, value, "is an error that a package declares as a variable, and errors.Is would not match a copy with it; give "+
		t.String()+" an Is method, or send a code")
}

// An address is its length (1 byte) and its bytes. An IPv6 one has its zone after them.

func (e *encoder) addr(at unsafe.Pointer) {
	a := *(*netip.Addr)(at)
	b, _ := a.WithZone("").AppendBinary(e.scratch[:0])
	e.out.byte(byte(len(b)))
	if e.out.bytes(b); a.Is6() {
		e.string(a.Zone())
	}
}

func (d *decoder) addr(at unsafe.Pointer) {
	n := d.in.byte()
	if n != 0 && n != 4 && n != 16 {
		corrupt("an IP address has a wrong length")
	}
	d.in.bytes(d.scratch[:n])
	a, _ := netip.AddrFromSlice(d.scratch[:n])
	if a.Is6() {
		a = a.WithZone(d.string())
	}
	*(*netip.Addr)(at) = a
}
