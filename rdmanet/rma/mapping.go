package rma

import (
	"math"
	"sync"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/memfd"
)

// Peers choose how many windows there are, and how large. A process that has used up
// its mappings or its address space dies when its heap next grows, so they get a part.
const (
	maxMappings    = 1 << 14                     // a quarter of Linux's default vm.max_map_count
	maxMappedBytes = min(1<<44, math.MaxInt/4+1) // an eighth of the address space
)

// mappings is what this process may still map of its peers' memory.
var mappings = allowance{count: maxMappings, bytes: maxMappedBytes}

type allowance struct {
	mu    sync.Mutex
	count int
	bytes int
}

func (a *allowance) take(size int) bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.count == 0 || size > a.bytes {
		return false
	}
	a.count, a.bytes = a.count-1, a.bytes-size
	return true
}

func (a *allowance) give(size int) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.count, a.bytes = a.count+1, a.bytes+size
}

func (e *Endpoint) onTable(h *header) error {
	if e.files == nil || e.peerTable != nil {
		return violation("it sent an access table twice, or without shared memory")
	}
	e.peerTable, _ = e.files.Map(memfd.ID(h.b), tableSize, true) // without it, nothing is mapped
	return nil
}

// mapWindow maps a window if it can. Otherwise the peer's agent stands in.
func (e *Endpoint) mapWindow(w *window, id memfd.ID, s slot) {
	size := padded(int(w.size))
	if e.peerTable == nil || s >= tableSlots || w.size > maxMappedBytes || !mappings.take(size) {
		_, _ = e.files.Map(id, 0, false) // which drops the descriptor
		return
	}
	if memory, err := e.files.Map(id, size, w.rights.writes()); err == nil {
		w.memory, w.table, w.slot = memory, tableIn(e.peerTable), s
	} else {
		mappings.give(size)
	}
}

func (w *window) unmap() {
	if w.memory != nil {
		link.UnmapPages(w.memory)
		w.memory = nil
		mappings.give(padded(int(w.size)))
	}
}
