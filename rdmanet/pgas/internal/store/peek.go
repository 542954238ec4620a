package store

import (
	"bytes"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/heap"
)

// Remote is another rank's heap.
type Remote interface {
	// Read fills b, after every earlier Read, and reports whether it could.
	Read(b []byte, at heap.Offset) bool
}

// Peeker looks keys up in another rank's table, without that rank's help. It trusts
// nothing that it reads until it has seen that the table did not change meanwhile.
type Peeker struct {
	before, after [headerSize]byte
	slots         [4 * slotSize]byte
	entry         [4 << 10]byte
}

// maxPeeks is the most slots that a Peeker looks at.
const maxPeeks = 256

// Load returns a value that is valid until the next call. Unless it is sure, the
// table was changing or gone, or the entry is long, and the owner must be asked.
func (p *Peeker) Load(from Remote, header heap.Offset, seed, hash uint64, key []byte) (value []byte, found, sure bool) {
	if !from.Read(p.before[:], header) || le.Uint64(p.before[:]) != seed || p.before[8]&1 != 0 {
		return nil, false, false
	}
	value, found, sure = p.search(from, hash, key)
	return value, found, sure && from.Read(p.after[:], header) && p.after == p.before
}

func (p *Peeker) search(from Remote, hash uint64, key []byte) (value []byte, found, sure bool) {
	t := tableWith(le.Uint64(p.before[16:]))
	var slots []byte
	for i := t.home(hash); i < t.home(hash)+maxPeeks; i, slots = i+1, slots[slotSize:] {
		if at := i & (t.size() - 1); len(slots) == 0 {
			slots = p.slots[:min(uint64(len(p.slots)), (t.size()-at)*slotSize)]
			if !from.Read(slots, t.slots+heap.Offset(at*slotSize)) {
				break
			}
		}
		s := readSlot(slots)
		if s.empty() {
			return nil, false, true
		}
		if s.hash != hash {
			continue
		}
		if s.length() < entryHead || s.length() > uint64(len(p.entry)) || !from.Read(p.entry[:s.length()], s.offset()) {
			break
		}
		if value, found = bytes.CutPrefix(p.entry[entryHead:s.length()], key); found && le.Uint32(p.entry[:]) == uint32(len(key)) {
			return value, true, true
		}
	}
	return nil, false, false
}
