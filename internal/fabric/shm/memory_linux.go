package shm

import (
	"errors"
	"os"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/ringbuf"
)

// The memory of a connection is a page with the dialer's and the listener's
// board, then the ring that the dialer writes, then the listener's. Each of the
// three starts on a page.

// line is a word on its own pair of cache lines, which processors fetch together.
type line struct {
	atomic.Uint64
	_ [120]byte
}

// board is where one side posts its state, in the host's byte order.
type board struct {
	// marks are indexed by the side of the peer that looks at them: how far
	// this side has written, and how far it has read.
	marks [2]line
	// wants are the peer's marks at which this side's sleeping calls want the
	// bell rung, or zero. The peer clears one when it rings.
	wants [2]line
}

func ringBytes(size ringbuf.Size) int { return max(int(size), os.Getpagesize()) }

func memoryBytes(size ringbuf.Size) int { return os.Getpagesize() + 2*ringBytes(size) }

// partOf returns the board and the ring pages that one role writes.
func partOf(mem []byte, size ringbuf.Size, r role) (*board, []byte) {
	boards := (*[2]board)(unsafe.Pointer(unsafe.SliceData(mem)))
	return &boards[r], mem[os.Getpagesize()+int(r)*ringBytes(size):][:ringBytes(size)]
}

// createMemory returns a file of zeros whose size nobody can change: touching a
// mapping past the end of its file would kill the process.
func createMemory(size ringbuf.Size) (int, error) {
	const flags = unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	fd, err := unix.MemfdCreate("rdmanet", flags|unix.MFD_NOEXEC_SEAL)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3
		fd, err = unix.MemfdCreate("rdmanet", flags)
	}
	if err != nil {
		return noFile, os.NewSyscallError("memfd_create", err)
	}
	if err = unix.Ftruncate(fd, int64(memoryBytes(size))); err == nil {
		_, err = unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK|unix.F_SEAL_GROW|unix.F_SEAL_SEAL)
	}
	if err != nil {
		_ = unix.Close(fd)
		return noFile, os.NewSyscallError("sizing a memfd", err)
	}
	return fd, nil
}

// checkMemory makes sure that the peer cannot make an access to the file fault.
// A file of huge pages could, however it is sealed.
func checkMemory(fd int, size ringbuf.Size) error {
	var stat unix.Stat_t
	var fs unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 ||
		unix.Fstat(fd, &stat) != nil || stat.Size != int64(memoryBytes(size)) ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return errors.New("the server's memory is not a sealed memfd of the agreed size")
	}
	return nil
}

func mapMemory(fd int, size ringbuf.Size) ([]byte, error) {
	mem, err := unix.Mmap(fd, 0, memoryBytes(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}
