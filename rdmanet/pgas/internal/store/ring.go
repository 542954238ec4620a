package store

import (
	"bytes"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/heap"
	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// ring is a circular array of cells, for vectors and deques. A cell is an element
// if they have a fixed size, and otherwise its offset (8) and length (8).
type ring struct {
	memory             *memory
	indirect           bool
	cellSize           uint64
	cells              heap.Offset
	room, first, count uint64
}

// newRing takes the size of an element, or zero if it varies.
func newRing(m *memory, size uint64) *ring {
	if size == 0 || size > uint64(len(m.bytes)) {
		return &ring{memory: m, indirect: true, cellSize: 16}
	}
	return &ring{memory: m, cellSize: size}
}

func (r *ring) release() {}

func (r *ring) cell(i uint64) []byte {
	return r.memory.at(r.cells+heap.Offset((r.first+i)%r.room*r.cellSize), r.cellSize)
}

// at returns an element in place.
func (r *ring) at(i uint64) []byte {
	cell := r.cell(i)
	if r.indirect {
		return r.memory.at(heap.Offset(le.Uint64(cell)), le.Uint64(cell[8:]))
	}
	return cell
}

func (r *ring) newCell(value []byte) (cell []byte, ok bool) {
	if !r.indirect {
		return value, true
	}
	at, ok := r.memory.allocate(uint64(len(value)))
	if !ok {
		return nil, false
	}
	copy(r.memory.at(at, uint64(len(value))), value)
	return message.AppendWords(nil, uint64(at), uint64(len(value))), true
}

func (r *ring) freeCell(cell []byte) {
	if r.indirect {
		r.memory.free(heap.Offset(le.Uint64(cell)))
	}
}

// grow doubles the room, or adds what there is memory for.
func (r *ring) grow() bool {
	for more := max(r.room, 4); more > 0; more /= 4 {
		at, ok := r.memory.allocate((r.room + more) * r.cellSize)
		if !ok {
			continue
		}
		if r.room > 0 {
			old, cut := r.memory.at(r.cells, r.room*r.cellSize), r.first*r.cellSize
			_ = append(append(r.memory.at(at, uint64(len(old)))[:0], old[cut:]...), old[:cut]...)
			r.memory.free(r.cells)
		}
		r.cells, r.room, r.first = at, r.room+more, 0
		return true
	}
	return false
}

// insert moves the elements on the shorter side.
func (r *ring) insert(at uint64, value []byte) bool {
	if r.count == r.room && !r.grow() {
		return false
	}
	cell, ok := r.newCell(value)
	if !ok {
		return false
	}
	if at < r.count-at {
		r.first = (r.first + r.room - 1) % r.room
		for i := range at {
			copy(r.cell(i), r.cell(i+1))
		}
	} else {
		for i := r.count; i > at; i-- {
			copy(r.cell(i), r.cell(i-1))
		}
	}
	copy(r.cell(at), cell)
	r.count++
	return true
}

func (r *ring) remove(at uint64) {
	r.freeCell(r.cell(at))
	if r.count--; at < r.count-at {
		for i := at; i > 0; i-- {
			copy(r.cell(i), r.cell(i-1))
		}
		r.first = (r.first + 1) % r.room
	} else {
		for i := at; i < r.count; i++ {
			copy(r.cell(i), r.cell(i+1))
		}
	}
}

func (r *ring) clear() {
	for i := uint64(0); r.indirect && i < r.count; i++ {
		r.freeCell(r.cell(i))
	}
	if r.room > 0 {
		r.memory.free(r.cells)
	}
	r.room, r.first, r.count = 0, 0, 0
}

func (r *ring) do(q *message.Request) (reply message.Reply) {
	switch q.Op {
	case message.Len:
		reply.A = r.count
	case message.Clear:
		r.clear()
	case message.Index:
		for reply.A < r.count && !bytes.Equal(r.at(reply.A), q.Value) {
			reply.A++
		}
		if reply.A == r.count {
			reply.Status = message.Absent
		}
	case message.Range:
		for i := q.A; i < r.count && len(reply.Data) < batchSize; i++ {
			reply.Data = message.AppendItem(reply.Data, r.at(i))
		}
	case message.At, message.Set, message.Insert, message.Remove:
		return r.doAt(q)
	default:
		return malformed
	}
	return reply
}

func (r *ring) doAt(q *message.Request) (reply message.Reply) {
	at, places := q.A, r.count
	if q.Op == message.Insert {
		places++
	}
	if q.B == message.Back {
		at = places - 1
	}
	switch {
	case places == 0 && q.B != 0:
		return status(message.Absent)
	case at >= places:
		return message.Reply{Status: message.BadIndex, A: r.count}
	}
	switch q.Op {
	case message.Insert:
		if !r.insert(at, q.Value) {
			return status(message.NoMemory)
		}
	case message.Set:
		cell, ok := r.newCell(q.Value)
		if !ok {
			return status(message.NoMemory)
		}
		r.freeCell(r.cell(at))
		copy(r.cell(at), cell)
	default:
		if reply.Data = bytes.Clone(r.at(at)); q.Op == message.Remove {
			r.remove(at)
		}
	}
	return reply
}
