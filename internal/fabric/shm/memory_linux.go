package shm

import (
	"errors"
	"os"
	"strconv"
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
func createMemory(size int) (int, error) {
	const flags = unix.MFD_CLOEXEC | unix.MFD_ALLOW_SEALING
	fd, err := unix.MemfdCreate("rdmanet", flags|unix.MFD_NOEXEC_SEAL)
	if errors.Is(err, unix.EINVAL) { // before Linux 6.3
		fd, err = unix.MemfdCreate("rdmanet", flags)
	}
	if err != nil {
		return noFile, os.NewSyscallError("memfd_create", err)
	}
	if err = unix.Ftruncate(fd, int64(size)); err == nil {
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
func checkMemory(fd, size int) error {
	var stat unix.Stat_t
	var fs unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 ||
		unix.Fstat(fd, &stat) != nil || stat.Size != int64(size) ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return errors.New("the peer's memory is not a sealed memfd of the agreed size")
	}
	return nil
}

func mapMemory(fd, size int, writable bool) ([]byte, error) {
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	mem, err := unix.Mmap(fd, 0, size, protection, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

// Memory is zeroed memory outside the Go heap, which Files can share.
type Memory struct {
	Bytes  []byte
	fd     int
	fenced map[Page]bool
}

// NewMemory returns size bytes that start on a page.
func NewMemory(size int) (*Memory, error) {
	fd, err := createMemory(size)
	if err != nil {
		return nil, err
	}
	// Another user who is given the file to read must not reopen it to write.
	_ = unix.Fchmod(fd, 0o400)
	mem, err := mapMemory(fd, size, true)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	return &Memory{Bytes: mem, fd: fd}, nil
}

func (m *Memory) reopenReadOnly() (int, error) {
	fd, err := unix.Open("/proc/self/fd/"+strconv.Itoa(m.fd), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return fd, os.NewSyscallError("open", err)
}

// CloseFile frees the descriptor of memory that will not be sent again, or fenced.
func (m *Memory) CloseFile() {
	if m.fd != noFile {
		_ = unix.Close(m.fd)
		m.fd = noFile
	}
}

// Free unmaps the memory. Peers keep their own mappings.
func (m *Memory) Free() {
	_ = unix.Munmap(m.Bytes)
	m.CloseFile()
}
