package memfd

import (
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

const noFile = -1

// Memory is a mapping of a file of zeros whose size nobody can change: touching a
// mapping past the end of its file would kill the process.
type Memory struct {
	Bytes  []byte
	fd     int
	fenced map[Page]bool
}

// New returns size bytes that start on a page.
func New(size int) (*Memory, error) {
	fd, err := create(size)
	if err != nil {
		return nil, err
	}
	// Another user who is given the file to read must not reopen it to write.
	_ = unix.Fchmod(fd, 0o400)
	mem, err := mmap(fd, size, true)
	if err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	_ = unix.Madvise(mem, unix.MADV_DONTFORK)
	return &Memory{Bytes: mem, fd: fd}, nil
}

func create(size int) (int, error) {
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

// Map maps a peer's file, if the peer cannot make an access to it fault. A file of
// huge pages could, however it is sealed.
func Map(fd, size int, writable bool) ([]byte, error) {
	var stat unix.Stat_t
	var fs unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(fd), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 ||
		unix.Fstat(fd, &stat) != nil || stat.Size != int64(size) ||
		unix.Fstatfs(fd, &fs) != nil || fs.Type != unix.TMPFS_MAGIC {
		return nil, errors.New("the peer's memory is not a sealed memfd of the agreed size")
	}
	return mmap(fd, size, writable)
}

func mmap(fd, size int, writable bool) ([]byte, error) {
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	mem, err := unix.Mmap(fd, 0, size, protection, unix.MAP_SHARED)
	return mem, os.NewSyscallError("mmap", err)
}

// Lend calls send with a descriptor of the file that has the given right.
func (m *Memory) Lend(writable bool, send func(fd int) error) error {
	if writable {
		return send(m.fd)
	}
	fd, err := unix.Open("/proc/self/fd/"+strconv.Itoa(m.fd), unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("open", err)
	}
	defer func() { _ = unix.Close(fd) }()
	return send(fd)
}

// IDOf returns the id of a descriptor's file.
func IDOf(fd int) ID {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat)
	return ID(stat.Ino)
}

// CloseFile frees the descriptor of memory that will not be lent again, or fenced.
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
