package link

import (
	"os"

	"golang.org/x/sys/unix"
)

// MapPages returns zeroed memory outside the Go heap that shares no page with
// anything else.
func MapPages(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	_ = unix.Madvise(mem, unix.MADV_DONTFORK) // a child must not share pages that a device writes
	return mem, nil
}

// UnmapPages frees what MapPages returned.
func UnmapPages(mem []byte) { _ = unix.Munmap(mem) }
