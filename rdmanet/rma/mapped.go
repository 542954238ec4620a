package rma

import "github.com/go-rdma/rdma/internal/fabric"

// mappedResult is how far an access got through a mapping.
type mappedResult uint8

const (
	finished     mappedResult = iota
	notBegun                  // it touched no memory
	interrupted               // a part may have been made, and making all again is harmless
	unrepeatable              // an atomic that may have changed the word
)

// accessMapped makes an access of at least one byte with this processor. A long one
// goes in pieces, so that the owner never has long to wait, or much to fence.
func (w *window) accessMapped(kind frameKind, offset int64, data []byte, word *wordOp) (old uint64, result mappedResult) {
	if kind == frameAtomic {
		return w.atomicMapped(offset, word)
	}
	for result = notBegun; len(data) > 0; result = interrupted {
		part := data[:min(len(data), maxPiece)]
		line := w.table.enter(w.slot, offset, len(part))
		if line == nil {
			return 0, result
		}
		if kind == framePut {
			fabric.Copy(w.memory[offset:], part)
		} else {
			fabric.Copy(part, w.memory[offset:])
		}
		if !line.leave() {
			return 0, interrupted
		}
		offset, data = offset+int64(len(part)), data[len(part):]
	}
	return 0, finished
}

func (w *window) atomicMapped(offset int64, word *wordOp) (old uint64, result mappedResult) {
	line := w.table.enter(w.slot, offset, int(word.width))
	if line == nil {
		return 0, notBegun
	}
	old = word.run(w.memory[offset:])
	switch {
	case line.leave():
		return old, finished
	case word.apply(old) == old:
		return 0, interrupted
	default:
		return 0, unrepeatable
	}
}
