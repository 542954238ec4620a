package rma

import (
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/go-rdma/rdma/internal/memfd"
)

// accessTable lets an owner end a key on shared memory without a word from the
// peer. The owner makes one for each endpoint, and both sides map it.
//
// The peer marks each access, and then looks at the key's state. The owner changes
// the state, and then looks at the marks. Go's atomics are sequentially consistent,
// also between processes, so the peer sees the change or the owner sees the mark.
//
// Either side can write all of it, so nothing that it holds is used unchecked.
type accessTable struct {
	marks  [tableMarks]markLine
	states [tableSlots]atomic.Uint32
}

const (
	// tableMarks is how many accesses can be in progress at once. Any more go
	// through the agent.
	tableMarks = 64
	tableSlots = maxMappings
	tableSize  = int(unsafe.Sizeof(accessTable{}))
)

func tableIn(memory []byte) *accessTable { return (*accessTable)(unsafe.Pointer(&memory[0])) }

// slot is an exposure's place in the table. It is not given to another until the
// peer has acknowledged the revocation.
type slot uint32

type keyState uint32

const (
	keyRevoked keyState = iota
	keyOpen
	keyByAgent // the key works, but the mapping must not be used
)

func (t *accessTable) state(s slot) keyState { return keyState(t.states[s].Load()) }

// pages is a run of a region's pages.
type pages struct{ first, end memfd.Page }

func (p pages) overlaps(q pages) bool { return p.first < q.end && q.first < p.end }

// mark describes an access that is in progress, and is zero for none:
//
//	cut (1 bit), zeros (3), slot (16), first page (36), number of pages (8)
//
// The owner sets cut before it fences any of those pages.
type mark uint64

const cut mark = 1 << 63

// markLine has a cache line to itself.
type markLine struct {
	atomic.Uint64
	_ [56]byte
}

// markOf describes an access of 1 to maxPiece bytes.
func markOf(s slot, offset int64, n int) mark {
	first, last := memfd.PageOf(offset), memfd.PageOf(offset+int64(n)-1)
	return mark(s)<<44 | mark(first)<<8 | mark(last-first+1)
}

func (m mark) slot() slot { return slot(uint16(m >> 44)) }

func (m mark) pages() pages {
	first := memfd.Page(m >> 8 & (1<<36 - 1))
	return pages{first, first + memfd.Page(uint8(m))}
}

// firstMark hashes the place of the caller's stack, so that goroutines seldom share a
// cache line. With one line for all, eight of them put at half the rate.
func firstMark() uint64 {
	var local byte
	return uint64(uintptr(unsafe.Pointer(&local))>>11) * 0x9e3779b97f4a7c15 >> 32 % tableMarks
}

// enter begins an access, or returns nil if the mapping must not be used for it.
func (t *accessTable) enter(s slot, offset int64, n int) *markLine {
	m := markOf(s, offset, n)
	// The look before the mark keeps a peer that tries again and again from holding the owner up.
	for i, first := uint64(0), firstMark(); i < tableMarks && t.state(s) == keyOpen; i++ {
		if line := &t.marks[(first+i)%tableMarks]; line.CompareAndSwap(0, uint64(m)) {
			if t.state(s) == keyOpen {
				return line
			}
			line.Store(0)
		}
	}
	return nil
}

// leave ends an access, and reports whether it reached the owner's memory for
// certain. If not, any part of it may have gone to pages that have been fenced.
func (l *markLine) leave() bool { return mark(l.Swap(0))&cut == 0 }

// ownTable is the owner's side of an access table. Fences use it from other
// endpoints, at any time, so it has a lock of its own, which is taken last.
type ownTable struct {
	mu     sync.Mutex
	memory *memfd.Memory // nil before the first shared exposure, and after the endpoint's end
	slots  map[exposureID]slot
	spare  []slot
}

// shareTable gives the peer the table, unless it has it.
func (e *Endpoint) shareTable() error {
	if e.table.slots != nil {
		return nil
	}
	memory, err := memfd.New(tableSize)
	if err != nil {
		return err
	}
	file, err := e.files.Send(memory, true)
	if err != nil {
		memory.Free()
		return err
	}
	memory.CloseFile()
	e.table.mu.Lock()
	e.table.memory, e.table.slots = memory, map[exposureID]slot{}
	e.table.mu.Unlock()
	e.output.send(frame{header: header{kind: frameTable, b: uint64(file)}})
	return nil
}

// with calls f if there is a table.
func (o *ownTable) with(f func(*accessTable)) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.memory != nil {
		f(tableIn(o.memory.Bytes))
	}
}

// open gives an exposure a slot, if there is one left.
func (o *ownTable) open(id exposureID) (s slot, ok bool) {
	o.with(func(t *accessTable) {
		if ok = len(o.slots) < tableSlots; !ok {
			return
		}
		s = slot(len(o.slots))
		if last := len(o.spare) - 1; last >= 0 {
			s, o.spare = o.spare[last], o.spare[:last]
		}
		o.slots[id] = s
		t.states[s].Store(uint32(keyOpen))
	})
	return s, ok
}

// holds reports whether x still has its slot. The caller is inside with.
func (o *ownTable) holds(x *exposure) bool {
	_, ok := o.slots[x.key.id]
	return ok
}

// release frees the slot of an exposure that the peer has unmapped.
func (o *ownTable) release(id exposureID) {
	o.with(func(t *accessTable) {
		if s, ok := o.slots[id]; ok {
			t.states[s].Store(uint32(keyRevoked))
			delete(o.slots, id)
			o.spare = append(o.spare, s)
		}
	})
}

// set changes the state of x's key. A revoked one stays so.
func (o *ownTable) set(x *exposure, state keyState) {
	o.with(func(t *accessTable) {
		if o.holds(x) && t.state(x.slot) != keyRevoked {
			t.states[x.slot].Store(uint32(state))
		}
	})
}

// accesses returns the pages of each access that is in progress through x's key.
func (o *ownTable) accesses(x *exposure) (all []pages) {
	o.eachMark(x, func(_ *markLine, m mark) { all = append(all, m.pages()) })
	return all
}

// cut tells the accesses through x's key that touch any of those pages.
func (o *ownTable) cut(x *exposure, fenced []pages) {
	o.eachMark(x, func(line *markLine, m mark) {
		if anyOverlap(fenced, m.pages()) {
			line.CompareAndSwap(uint64(m), uint64(m|cut)) // fails if the access has ended
		}
	})
}

func (o *ownTable) eachMark(x *exposure, f func(*markLine, mark)) {
	o.with(func(t *accessTable) {
		if !o.holds(x) {
			return
		}
		for i := range t.marks {
			if m := mark(t.marks[i].Load()); m != 0 && m.slot() == x.slot {
				f(&t.marks[i], m)
			}
		}
	})
}

func (o *ownTable) free() {
	o.with(func(*accessTable) {
		o.memory.Free()
		o.memory = nil
	})
}
