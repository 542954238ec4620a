package verbs

import (
	"math/bits"
	"os"
	"runtime"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

func mapAnonymous(size int) ([]byte, error) {
	mem, err := unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	return unshared(mem, err)
}

func mapFile(f *os.File, offset int64, size int, writable bool) (mem []byte, err error) {
	protection := unix.PROT_READ
	if writable {
		protection |= unix.PROT_WRITE
	}
	raw, err := f.SyscallConn()
	if err != nil {
		return nil, err
	}
	if closed := raw.Control(func(fd uintptr) { mem, err = unix.Mmap(int(fd), offset, size, protection, unix.MAP_SHARED) }); closed != nil {
		return nil, closed
	}
	return unshared(mem, err)
}

// unshared keeps the result of mmap from child processes. Before Linux 5.12, a
// copy on write after a fork could leave the device with the child's page.
func unshared(mem []byte, err error) ([]byte, error) {
	if err != nil {
		return nil, os.NewSyscallError("mmap", err)
	}
	if err := unix.Madvise(mem, unix.MADV_DONTFORK); err != nil {
		_ = unmap(mem)
		return nil, os.NewSyscallError("madvise", err)
	}
	return mem, nil
}

func unmap(mem []byte) error { return os.NewSyscallError("munmap", unix.Munmap(mem)) }

// bitmask returns a set in the kernel's form. It has at least one member.
func bitmask[N CPU | NUMANode](members []N) []uint {
	mask := make([]uint, int(slices.Max(members))/bits.UintSize+1)
	for _, n := range members {
		mask[n/bits.UintSize] |= 1 << (n % bits.UintSize)
	}
	return mask
}

// bindMemory decides where pages that have not been touched will lie.
func bindMemory(mem []byte, nodes []NUMANode) error {
	const bind = 2 // MPOL_BIND
	mask := bitmask(nodes)
	// The kernel reads one bit fewer than it is told.
	_, _, errno := unix.Syscall6(unix.SYS_MBIND, uintptr(unsafe.Pointer(&mem[0])), uintptr(len(mem)),
		bind, uintptr(unsafe.Pointer(&mask[0])), uintptr(len(mask)*bits.UintSize+1), 0)
	if errno != 0 {
		return os.NewSyscallError("mbind", errno)
	}
	return nil
}

// pinThread locks the goroutine to its thread and confines that, until undo.
func pinThread(cpus []CPU) (undo func(), err error) {
	runtime.LockOSThread()
	var before unix.CPUSet
	unknown := unix.SchedGetaffinity(0, &before)
	mask := bitmask(cpus)
	_, _, errno := unix.RawSyscall(unix.SYS_SCHED_SETAFFINITY, 0, uintptr(len(mask)*bits.UintSize/8), uintptr(unsafe.Pointer(&mask[0])))
	if errno != 0 {
		runtime.UnlockOSThread()
		return nil, os.NewSyscallError("sched_setaffinity", errno)
	}
	return func() {
		// A thread that stays confined stays locked, and ends with the goroutine.
		if unknown == nil && unix.SchedSetaffinity(0, &before) == nil {
			runtime.UnlockOSThread()
		}
	}, nil
}

// yieldThread lets other threads that wait for this processor run.
func yieldThread() { _, _, _ = unix.RawSyscall(unix.SYS_SCHED_YIELD, 0, 0, 0) }
