package rma

import "github.com/go-rdma/rdma/internal/link"

// mappedResult is how far an access got through a mapping.
type mappedResult uint8

const (
	finished     mappedResult = iota
	notBegun                  // it touched no memory
	interrupted               // a part has been made, and the rest can go another way
	unrepeatable              // it may have changed memory, which others may have changed since
)

// cut returns the result of a put or get whose pages were fenced off under it.
func (k frameKind) cut() mappedResult {
	if k == framePut {
		return unrepeatable
	}
	return interrupted
}

// copyAtOnce is the usual put or get on shared memory, with no call but the copy: a
// short one, through a recent window, whose first mark is free. It reports whether it
// was that. The general way takes 8 ns more, an eighth of a put of 4 KiB.
func (e *Endpoint) copyAtOnce(kind frameKind, at *Addr, data []byte, r *Request) bool {
	n := int64(len(data))
	if e.files == nil || n == 0 || n > maxPiece || r.usable() != nil {
		return false
	}
	e.mapping.RLock()
	w := e.recent[at.Key.id%recentWindows]
	if w == nil || w.memory == nil || w.id != at.Key.id || at.Key.owner != e.peer.id ||
		w.rights&kind.needs() == 0 || at.Offset < 0 || at.Offset > w.size-n || w.table.state(w.slot) != keyOpen {
		e.mapping.RUnlock()
		return false
	}
	line, result := &w.table.marks[firstMark()], notBegun
	if line.CompareAndSwap(0, uint64(markOf(w.slot, at.Offset, len(data)))) {
		to, from := w.memory[at.Offset:], data
		if kind == frameGet {
			to, from = from, to
		}
		if w.table.state(w.slot) == keyOpen {
			link.Copy(to, from)
			result = finished
		}
		if !line.leave() && result == finished {
			result = kind.cut()
		}
	}
	e.mapping.RUnlock()
	switch result {
	case finished:
		e.doneAtOnce(r, 0)
	case interrupted, unrepeatable:
		_ = e.submit(w, kind, at.Offset, data, &noWord, r, result)
	}
	return result != notBegun
}

// copyMapped makes a put or get of at least one byte with this processor. A long one
// goes in pieces, so that the owner never has long to wait, or much to fence.
func (w *window) copyMapped(kind frameKind, offset int64, data []byte) (done int, result mappedResult) {
	for result = notBegun; done < len(data); result = interrupted {
		at, part := offset+int64(done), data[done:min(len(data), done+maxPiece)]
		line := w.table.enter(w.slot, at, len(part))
		if line == nil {
			return done, result
		}
		if kind == framePut {
			link.Copy(w.memory[at:], part)
		} else {
			link.Copy(part, w.memory[at:])
		}
		if !line.leave() {
			return done, kind.cut()
		}
		done += len(part)
	}
	return done, finished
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
