package rma

import (
	"math"
	"sync/atomic"
	"unsafe"

	"github.com/go-rdma/rdma/internal/link/rc"
)

// wordOp is an atomic operation on a word of 4 or 8 bytes.
type wordOp struct {
	op               Op
	width            uint8
	operand, compare uint64
}

func (w wordOp) valid() bool { return w.op >= Add && w.op <= Xor && (w.width == 4 || w.width == 8) }

func (w wordOp) mask() uint64 { return math.MaxUint64 >> (64 - 8*w.width) }

// apply returns what the operation makes of a word.
func (w wordOp) apply(old uint64) uint64 {
	next := w.operand
	switch w.op {
	case Add:
		next += old
	case And:
		next &= old
	case Or:
		next |= old
	case Xor:
		next ^= old
	case CompareAndSwap:
		if old != w.compare&w.mask() {
			next = old
		}
	case Swap:
	}
	return next & w.mask()
}

// run does the operation with the processor, and returns the old value.
func (w wordOp) run(word []byte) uint64 {
	p := unsafe.Pointer(unsafe.SliceData(word))
	if w.width == 4 {
		return update((*atomic.Uint32)(p), w)
	}
	return update((*atomic.Uint64)(p), w)
}

type atomicWord[T uint32 | uint64] interface {
	Load() T
	Add(T) T
	CompareAndSwap(old, next T) bool
}

func update[T uint32 | uint64, W atomicWord[T]](word W, w wordOp) uint64 {
	if w.op == Add && w.operand != 0 {
		return uint64(word.Add(T(w.operand)) - T(w.operand))
	}
	for {
		old := word.Load()
		if next := T(w.apply(uint64(old))); next == old || word.CompareAndSwap(old, next) {
			return uint64(old)
		}
	}
}

// A card can only add to 64 bits, and compare and swap them. Anything else is a
// compare-and-swap of the 64 bits around the word, against a guess at them. A wrong
// guess changes nothing, and brings the right value for the next try. Every machine
// with RDMA here is little-endian.

func (w wordOp) native() bool { return w.width == wordSize && (w.op == Add || w.op == CompareAndSwap) }

// onCard returns the card's operation for the word at offset.
func (w wordOp) onCard(offset int64, guess uint64) (op rc.Op, operand, compare uint64) {
	switch {
	case w.native() && w.op == Add:
		return rc.OpFetchAdd, w.operand, 0
	case w.native():
		return rc.OpCompareSwap, w.operand, w.compare
	}
	shift := 8 * (offset % wordSize)
	return rc.OpCompareSwap, guess&^(w.mask()<<shift) | w.apply(guess>>shift&w.mask())<<shift, guess
}

// afterCard takes the 64 bits that the card found. It returns the word's old
// value if the operation is done, and otherwise the next guess.
func (w wordOp) afterCard(offset int64, guess, found uint64) (value uint64, done bool) {
	old := found >> (8 * (offset % wordSize)) & w.mask()
	if w.native() || found == guess || w.apply(old) == old {
		return old, true
	}
	return found, false
}
