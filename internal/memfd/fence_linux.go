package memfd

import (
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Fence makes the pages from first up to end this process's own, in place: what a
// peer does with its mapping of them no longer shows here, and the reverse. No write
// by this process is lost, even one that is made meanwhile. A device that has
// registered those pages keeps the old ones. One goroutine at a time calls it.
func (m *Memory) Fence(first, end Page) error {
	for first < end {
		stop := first
		for stop < end && !m.fenced[stop] { // a second private mapping would discard the first
			stop++
		}
		if stop > first {
			if err := m.makePrivate(first, stop); err != nil {
				return err
			}
		}
		first = stop + 1
	}
	return nil
}

func (m *Memory) makePrivate(first, end Page) error {
	offset, size := first.Offset(), (end - first).Offset()
	start := unsafe.Pointer(&m.Bytes[offset])
	_, err := unix.MmapPtr(m.fd, offset, start, uintptr(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_FIXED)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(unsafe.Slice((*byte)(start), size), unix.MADV_DONTFORK)
	if m.fenced == nil {
		m.fenced = map[Page]bool{}
	}
	// A private page shows the file until its first write, which copies it.
	for p := first; p < end; p++ {
		(*atomic.Uint32)(unsafe.Pointer(&m.Bytes[p.Offset()])).Add(0)
		m.fenced[p] = true
	}
	// A hole leaves private copies alone, and a peer that is still reading finds zeros.
	_ = unix.Fallocate(m.fd, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, offset, size)
	return nil
}
