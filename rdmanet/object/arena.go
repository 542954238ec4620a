package object

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"slices"
	"sync"
	"unsafe"
)

// An arena is a block of 8-byte words. It starts with
//
//	"ARN", sealedVersion (1 byte), zeros (4), the words in use (4), the root's place (4)
//
// in little-endian order. Each allocation is a label and then its bytes, rounded
// up to whole words and at least one. A reference is the place of a label.
const (
	wordSize    = 8
	headerWords = 2
	headerSize  = headerWords * wordSize
	arenaMagic  = "ARN" + string(rune(sealedVersion)) + "\x00\x00\x00\x00"
	// maxArena keeps sizes within 32 bits, and within an int.
	maxArena = min(math.MaxUint32, math.MaxInt) &^ (wordSize - 1)
)

type (
	// place counts words from the start of an arena.
	place uint32
	// typeTag is a hash of a type's description.
	typeTag uint32
	// label has a type's tag in its upper half, and a length in bytes in its lower.
	label uint64
)

func labelOf(tag typeTag, size uint32) label { return label(tag)<<32 | label(size) }

// words returns how many follow the label.
func (l label) words() uint64 { return max(1, (uint64(uint32(l))+wordSize-1)/wordSize) }

// Arena is a block of memory of a fixed capacity that holds values and the
// references between them. Any number of goroutines may read it. One that
// allocates, resets, seals, sends or receives must have it to itself.
type Arena struct {
	words []label // in use; the capacity is the arena's

	mu     sync.Mutex
	padded map[typeTag]*plan // of the types with padding or locks that have been viewed
}

// NewArena returns an empty arena on the Go heap, with a capacity in bytes of up
// to 4 GiB. It takes 16 of them itself, and each allocation takes 8 besides its
// size, which is rounded up to a multiple of 8.
func NewArena(capacity int) (*Arena, error) {
	if capacity < headerSize || capacity > maxArena {
		return nil, fmt.Errorf("object: an arena of %d bytes; want %d to %d", capacity, headerSize, maxArena)
	}
	return &Arena{words: make([]label, headerWords, capacity/wordSize)}, nil
}

// ArenaIn returns an empty arena in the given memory, such as an rma region's. It
// must start at a multiple of 8, and the arena uses up to 4 GiB of it.
func ArenaIn(memory []byte) (*Arena, error) {
	a, err := arenaOver(memory)
	if err == nil {
		clear(a.words) // so that the nil reference finds no label
	}
	return a, err
}

func arenaOver(memory []byte) (*Arena, error) {
	at := unsafe.Pointer(unsafe.SliceData(memory))
	if len(memory) < headerSize || uintptr(at)%wordSize != 0 {
		return nil, fmt.Errorf("object: an arena in %d bytes at %p; want at least %d, at a multiple of %d", len(memory), at, headerSize, wordSize)
	}
	return &Arena{words: unsafe.Slice((*label)(at), min(len(memory), maxArena)/wordSize)[:headerWords]}, nil
}

// Len returns the bytes in use, which is how many an [ArenaSender] sends.
func (a *Arena) Len() int { return len(a.words) * wordSize }

// Reset empties the arena. Its views go on working. Its references, and the
// pointers and slices that came from them, must not be used again.
func (a *Arena) Reset() { a.words = a.words[:headerWords] }

// memory returns the whole capacity.
func (a *Arena) memory() []byte {
	return bytesAt(unsafe.Pointer(unsafe.SliceData(a.words)), cap(a.words)*wordSize)
}

var errNoArena = errors.New("object: no arena; use NewArena, ArenaIn or Open, and then ViewOf")

// allocate returns count zero values.
func (a *Arena) allocate(tag typeTag, count, size int) (place, unsafe.Pointer, error) {
	if a == nil || a.words == nil {
		return 0, nil, errNoArena
	}
	at, bytes := len(a.words), times(uint64(count), size)
	l := labelOf(tag, uint32(bytes))
	if count < 0 || count > maxArena || bytes > maxArena || l.words() >= uint64(cap(a.words)-at) {
		return 0, nil, fmt.Errorf("%w: %d values of %d bytes, for an arena with %d of %d bytes free; make a larger one",
			ErrTooLarge, count, size, (cap(a.words)-at)*wordSize, cap(a.words)*wordSize)
	}
	a.words = a.words[:at+1+int(l.words())]
	a.words[at] = l
	clear(a.words[at+1:])
	return place(at), unsafe.Pointer(&a.words[at+1]), nil
}

// find returns the allocation at a place if it has that label, and otherwise nil.
func (a *Arena) find(at place, l label) unsafe.Pointer {
	if a == nil || at < headerWords || uint64(at)+l.words() >= uint64(len(a.words)) || a.words[at] != l {
		return nil
	}
	return unsafe.Pointer(&a.words[at+1])
}

// stringTag is the tag of a string's bytes.
const stringTag typeTag = 1

// NewString copies s into the arena.
func (a *Arena) NewString(s string) (String, error) {
	if s == "" {
		return String{}, nil
	}
	at, data, err := a.allocate(stringTag, len(s), 1)
	if err != nil {
		return String{}, err
	}
	copy(bytesAt(data, len(s)), s)
	return String{at: at, length: uint32(len(s))}, nil
}

// Bytes returns a string's bytes in place. They are no Go string, since those never
// change and the arena's memory can.
func (a *Arena) Bytes(s String) ([]byte, error) {
	if s.length == 0 {
		return nil, nil
	}
	data := a.find(s.at, labelOf(stringTag, s.length))
	if data == nil {
		return nil, ErrBadReference
	}
	return bytesAt(data, int(s.length)), nil
}

// block completes the header, clears all padding, and returns the bytes in use. If
// a lock is held, a stream gets a copy of them in which it is free.
func (a *Arena) block(root place, of *layout, to format) ([]byte, error) {
	if a == nil || a.words == nil {
		return nil, errNoArena
	}
	if root != 0 && a.find(root, of.label) == nil {
		return nil, fmt.Errorf("the root: %w", ErrBadReference)
	}
	b := a.memory()[:a.Len()]
	copy(b, arenaMagic)
	binary.LittleEndian.PutUint32(b[8:], uint32(len(a.words)))
	binary.LittleEndian.PutUint32(b[12:], uint32(root))
	inUse := a.scrub()
	for _, part := range inUse {
		switch p := part.step.plan; {
		case part.step.form == formZero:
			return nil, fmt.Errorf("%w: %s is a %v %s", ErrUnsupported, part.path(), p.typ, whyOnlyZero(p.typ))
		case to == sealedArena:
			return nil, fmt.Errorf("%w: %s is a lock that is held, and would be for all who open the arena; unlock it first", ErrUnsupported, part.path())
		}
	}
	if len(inUse) > 0 {
		b = slices.Clone(b)
	}
	for _, part := range inUse {
		clear(b[part.start+part.offset:][:part.step.count])
	}
	return b, nil
}

// readHeader returns the size of a block in bytes, and its root.
func readHeader(b *[headerSize]byte) (size int, root place, err error) {
	words := binary.LittleEndian.Uint32(b[8:])
	switch {
	case string(b[:3]) == arenaMagic[:3] && b[3] != arenaMagic[3]:
		return 0, 0, fmt.Errorf("%w: the arena is of version %d, the receiver of %d; upgrade the older side", ErrMismatch, b[3], arenaMagic[3])
	case string(b[:8]) != arenaMagic || words < headerWords || words > maxArena/wordSize:
		return 0, 0, fmt.Errorf("%w: it does not start as an arena that was sealed or sent", ErrCorrupt)
	}
	return int(words) * wordSize, place(binary.LittleEndian.Uint32(b[12:])), nil
}

// partInUse is a lock that is held, or a part that must be zero and is not.
type partInUse struct {
	step   step
	of     *plan // of the allocation's values
	start  int   // of those, in the arena
	offset int   // from there
}

func (p partInUse) path() string { return p.of.typ.String() + p.of.pathTo(p.offset%p.of.size) }

// scrub clears padding, into which assigning a whole struct may have copied anything.
func (a *Arena) scrub() (inUse []partInUse) {
	for at := uint64(headerWords); len(a.padded) > 0 && at < uint64(len(a.words)); {
		l := a.words[at]
		if p, data := a.padded[typeTag(l>>32)], a.find(place(at), l); p != nil && data != nil {
			clearPadding(p, bytesAt(data, int(uint32(l))), func(s step, part unsafe.Pointer) {
				inUse = append(inUse, partInUse{step: s, of: p, start: int(at+1) * wordSize, offset: int(uintptr(part) - uintptr(data))})
			})
		}
		at += 1 + l.words()
	}
	return inUse
}

func clearPadding(p *plan, values []byte, inUse func(step, unsafe.Pointer)) {
	for ; len(values) >= p.size; values = values[p.size:] {
		end := 0
		for _, s := range p.steps {
			clear(values[end:s.offset])
			switch end = s.offset + s.count; s.form {
			case formFlat:
			case formArray:
				end = s.offset + s.count*s.plan.size
				clearPadding(s.plan, values[s.offset:end], inUse)
			default:
				if part := unsafe.Pointer(&values[s.offset]); !s.plan.isZero(part) {
					inUse(s, part)
				}
			}
		}
		clear(values[end:p.size])
	}
}
