package shm

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// These calls cannot block, so the scheduler is not told of them. Telling it wakes the
// runtime's monitor thread in a process that has been idle, which doubled that thread's
// wake-ups under gRPC and HTTP.

func send(fd uintptr, p []byte) (int, unix.Errno) {
	n, _, errno := unix.RawSyscall6(unix.SYS_SENDTO, fd, uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)),
		unix.MSG_DONTWAIT|unix.MSG_NOSIGNAL, 0, 0)
	return int(n), errno
}

// discard takes bytes out of the socket, and closes their descriptors.
func discard(fd uintptr, scratch []byte) int {
	n, _, errno := unix.RawSyscall6(unix.SYS_RECVFROM, fd, uintptr(unsafe.Pointer(unsafe.SliceData(scratch))), uintptr(len(scratch)),
		unix.MSG_DONTWAIT, 0, 0)
	if errno != 0 {
		return 0
	}
	return int(n)
}

// peek returns the bytes after those that it has returned before, given SO_PEEK_OFF. It
// also returns the descriptor that has come with them, or noFile. The kernel closes any more.
func peek(fd uintptr, p []byte) (n, file int, errno unix.Errno) {
	var control struct {
		unix.Cmsghdr
		file int32
	}
	data := unix.Iovec{Base: unsafe.SliceData(p)}
	data.SetLen(len(p))
	m := unix.Msghdr{Iov: &data, Iovlen: 1, Control: (*byte)(unsafe.Pointer(&control))}
	m.SetControllen(unix.CmsgLen(4))
	got, _, errno := unix.RawSyscall(unix.SYS_RECVMSG, fd, uintptr(unsafe.Pointer(&m)), unix.MSG_PEEK|unix.MSG_DONTWAIT|unix.MSG_CMSG_CLOEXEC)
	if errno != 0 || control.Level != unix.SOL_SOCKET || control.Type != unix.SCM_RIGHTS || int(control.Len) != unix.CmsgLen(4) {
		return int(got), noFile, errno
	}
	return int(got), int(control.file), 0
}
