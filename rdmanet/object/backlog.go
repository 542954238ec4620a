package object

import "unsafe"

// referent is what a reference leads to: n values, or a map with n entries.
type referent struct {
	plan  *plan // of the values, or of the map
	at    unsafe.Pointer
	n     int
	isMap bool
}

// backlog holds the referents that have been put off, oldest first.
type backlog struct{ now, next []referent }

// drain visits them all, and those that the visits put off.
func (b *backlog) drain(visit func(referent, level)) {
	for len(b.next) > 0 {
		clear(b.now)
		b.now, b.next = b.next, b.now[:0]
		for _, r := range b.now {
			visit(r, level{})
		}
	}
}

// reset keeps the memory of a small backlog, and nothing that it refers to.
func (b *backlog) reset() {
	const small = 1 << 10
	clear(b.now)
	clear(b.next)
	if b.now, b.next = b.now[:0], b.next[:0]; cap(b.now)+cap(b.next) > small {
		*b = backlog{}
	}
}
