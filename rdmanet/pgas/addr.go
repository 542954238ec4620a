package pgas

import "fmt"

// Rank is the number of a process in its group, from zero.
type Rank int32

// MaxSize is the most ranks in a group.
const MaxSize = 1 << (64 - offsetBits)

// Addr is a global address: a rank in the upper 24 bits, and a place in its
// memory in the lower 40. Zero is no valid address. An Addr means the same on
// every rank, and can be the value of a [Word].
type Addr uint64

// offset is the lower part of an Addr.
type offset uint64

// A rank's address space. Every region has an unused page before it.
const (
	offsetBits = 40
	pageSize   = 4 << 10

	starterBase    offset = pageSize
	heapBase       offset = 1 << 32
	registeredBase offset = 1 << 38
	spaceEnd       offset = 1<<offsetBits - pageSize
)

func addrOf(r Rank, at offset) Addr { return Addr(r)<<offsetBits | Addr(at) }

// Rank returns the rank whose memory a is in.
func (a Addr) Rank() Rank { return Rank(a >> offsetBits) }

func (a Addr) offset() offset { return offset(a) & (1<<offsetBits - 1) }

// Add returns the address n bytes on, or one that is not valid if that would
// leave the rank.
func (a Addr) Add(n int) Addr {
	if next := a + Addr(n); next.Rank() == a.Rank() {
		return next
	}
	return addrOf(a.Rank(), 0)
}

// String returns the rank and the place, as in 3:0x1000.
func (a Addr) String() string { return fmt.Sprintf("%d:%#x", a.Rank(), uint64(a.offset())) }

func badRange(at Addr, size int) error {
	return fmt.Errorf("%w: %d bytes at %v", ErrBadAddress, size, at)
}
