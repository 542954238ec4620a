package pgas

import (
	"context"
	"unsafe"

	"github.com/go-rdma/rdma/rdmanet/rma"
)

// Word is a 32-bit or 64-bit integer at a global address that is a multiple of its
// size. An [Addr] or an [ID] can be its type.
//
// Its operations are atomic against those of every rank on every transport, and
// against the owner's use of sync/atomic, but not against a copy.
type Word[T rma.Word] struct {
	group    *Group
	at, into Addr
	keepsOld bool
}

// WordAt returns the word at an address.
func WordAt[T rma.Word](g *Group, at Addr) Word[T] { return Word[T]{group: g, at: at} }

// Into returns the same word, whose operations also write the old value to dst
// before they are done.
func (w Word[T]) Into(dst Addr) Word[T] {
	w.into, w.keepsOld = dst, true
	return w
}

// Result is the handle of an atomic operation, with the word's old value.
type Result[T rma.Word] struct {
	Handle
	old T // if it was done at once
}

// Old waits as Wait does, and returns the value that the word had before the operation.
func (r Result[T]) Old(ctx context.Context) (T, error) {
	if err := r.Wait(ctx); err != nil || r.op == nil {
		return r.old, err
	}
	return T(r.op.task.old), nil
}

func (w Word[T]) start(op rma.Op, operand, comparand T, after Handle) Result[T] {
	t := task{other: w.into, keepsOld: w.keepsOld, access: access{
		kind: atomicAccess, at: w.at, op: op, width: uint8(unsafe.Sizeof(operand)), operand: uint64(operand), comparand: uint64(comparand),
	}}
	h := w.group.operations.start(&t, after)
	return Result[T]{Handle: h, old: T(t.old)}
}

// Load reads the word.
func (w Word[T]) Load(after Handle) Result[T] { return w.start(rma.Add, 0, 0, after) }

// Add adds delta.
func (w Word[T]) Add(delta T, after Handle) Result[T] { return w.start(rma.Add, delta, 0, after) }

// Swap sets the word.
func (w Word[T]) Swap(value T, after Handle) Result[T] { return w.start(rma.Swap, value, 0, after) }

// CompareAndSwap sets the word to value if it is old.
func (w Word[T]) CompareAndSwap(old, value T, after Handle) Result[T] {
	return w.start(rma.CompareAndSwap, value, old, after)
}

// And clears the bits that mask does not have.
func (w Word[T]) And(mask T, after Handle) Result[T] { return w.start(rma.And, mask, 0, after) }

// Or sets the bits of mask.
func (w Word[T]) Or(mask T, after Handle) Result[T] { return w.start(rma.Or, mask, 0, after) }

// Xor flips the bits of mask.
func (w Word[T]) Xor(mask T, after Handle) Result[T] { return w.start(rma.Xor, mask, 0, after) }
