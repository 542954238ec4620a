package object

import (
	"fmt"
	"math"
	"unsafe"
)

// seen numbers the referents of one type in the value that is being sent.
//
// It is a chained hash table in which neighbours in memory get neighbouring
// chains. Things that were allocated together tend to be walked together, so the
// table is then used in order, where a mixing hash would miss the cache each time.
// The value keeps its referents alive, and the heap does not move them.
type seen struct {
	chains  []uint32 // the number of the first entry, plus one
	entries []sighting
	idle    uint8 // values in a row for which the table was far too large
}

type sighting struct {
	address uintptr
	length  uint32
	next    uint32
}

const (
	minChains    = 64
	maxReferents = 1 << 30
)

func (s *seen) chain(address uintptr, length uint32) *uint32 {
	const pageBits, golden = 12, 0x9e3779b97f4a7c15
	page := (uint64(address>>pageBits)<<4 + uint64(address&15) + uint64(length)<<40) * golden >> 32
	return &s.chains[(uintptr(page)+address&(1<<pageBits-1)>>4)&uintptr(len(s.chains)-1)]
}

// find returns the number of a referent that has been seen, and otherwise notes it.
func (s *seen) find(address uintptr, n int) (number uint32, repeated bool) {
	if len(s.entries) >= len(s.chains)/2 {
		s.grow()
	}
	length := uint32(min(uint64(n), math.MaxUint32)) // at which lengths cannot be told apart
	chain := s.chain(address, length)
	for i := *chain; i != 0 && length != math.MaxUint32; {
		e := &s.entries[i-1]
		if e.address == address && e.length == length {
			return i - 1, true
		}
		i = e.next
	}
	s.entries = append(s.entries, sighting{address: address, length: length, next: *chain})
	*chain = uint32(len(s.entries))
	return 0, false
}

// fetch loads the start of each pointer's chain, and returns a sum of what it read.
func (s *seen) fetch(pointers []unsafe.Pointer) byte {
	if len(s.entries) == 0 {
		return 0
	}
	var sum uint32
	for _, at := range pointers {
		sum += *s.chain(uintptr(at), 0)
	}
	for _, at := range pointers {
		sum += s.entries[max(*s.chain(uintptr(at), 0), 1)-1].next
	}
	return byte(sum)
}

func (s *seen) grow() {
	if len(s.entries) >= maxReferents {
		fail(fmt.Errorf("%w: over %d referents of one type; send the value in parts", ErrTooLarge, len(s.entries)))
	}
	s.chains = make([]uint32, max(minChains, 2*len(s.chains)))
	s.entries = append(make([]sighting, 0, len(s.chains)/2), s.entries...)
	for i := range s.entries {
		e := &s.entries[i]
		chain := s.chain(e.address, e.length)
		e.next, *chain = *chain, uint32(i+1)
	}
}

// reset empties the table in time proportional to its entries, and frees it once
// it has long been too large.
func (s *seen) reset() {
	const sparse, patience = 32, 16
	if len(s.entries) >= len(s.chains)/sparse {
		clear(s.chains)
		s.entries, s.idle = s.entries[:0], 0
		return
	}
	for _, e := range s.entries {
		*s.chain(e.address, e.length) = 0
	}
	s.entries = s.entries[:0]
	if s.idle++; s.idle > patience && len(s.chains) > sparse*minChains {
		*s = seen{}
	}
}
