package syscall

import (
	"sync"
	"sync/atomic"
	"unsafe"
)

// `rdmanet go` has added this file. It diverts two kinds of system call to the engine: those on
// the sentinel that a raw read's function gets, and those that hand a descriptor on.

// rdmanetEngine is the engine's api.Descriptors, which this package cannot import.
type rdmanetEngine = interface {
	Receive(sentinel int, p []byte, peek bool) (int, Errno)
	StandIn(sentinel int) (fd int, done func(), err Errno)
	Socket(sentinel int) int
	Duplicate(fd int) (int, Errno)
	Share(fd, epoll int) Errno
}

var rdmanet atomic.Pointer[rdmanetEngine]

// RouteToRdmanet is called by package net.
func RouteToRdmanet(e rdmanetEngine) { rdmanet.Store(&e) }

// RdmanetDuplicate returns the descriptor to duplicate in place of fd.
func RdmanetDuplicate(fd int) (int, Errno) {
	e := rdmanet.Load()
	if e == nil {
		return fd, 0
	}
	if isSentinel(uintptr(fd)) {
		fd = (*e).Socket(fd)
	}
	return (*e).Duplicate(fd)
}

// undiverted in a call's number sends it to the kernel.
const undiverted = 1 << 40

//go:nosplit
//go:norace
func isSentinel(fd uintptr) bool { return fd>>30 == 1 }

// divertsRaw is for RawSyscall, which also runs after fork. What it diverts is never called there.
//
//go:nosplit
//go:norace
func divertsRaw(trap, a1 uintptr) bool {
	if !isSentinel(a1) {
		return trap == SYS_EPOLL_CTL
	}
	switch trap {
	case SYS_READ, SYS_READV, SYS_RECVFROM, SYS_RECVMSG, SYS_RECVMMSG, SYS_SPLICE, SYS_IOCTL, SYS_SHUTDOWN,
		SYS_WRITE, SYS_WRITEV, SYS_SENDTO, SYS_SENDMSG,
		SYS_GETSOCKOPT, SYS_SETSOCKOPT, SYS_GETSOCKNAME, SYS_GETPEERNAME, SYS_FSTAT, SYS_FCNTL:
		return true
	}
	return false
}

//go:nosplit
//go:norace
func diverts(trap, a1, a2 uintptr) bool {
	return isDup(trap, a2) || trap == SYS_SENDMSG || trap == SYS_PPOLL || trap == rdmanetPoll ||
		trap == SYS_SENDFILE && isSentinel(a2) || divertsRaw(trap, a1)
}

//go:nosplit
//go:norace
func isDup(trap, a2 uintptr) bool {
	return trap == SYS_DUP || trap == rdmanetDup2 || trap == SYS_DUP3 || trap == SYS_FCNTL && (a2 == F_DUPFD || a2 == F_DUPFD_CLOEXEC)
}

// diverted is such a call. The stack may move while the engine runs. So arguments that could
// point into it are kept as pointers too, which the runtime adjusts. None is given to the engine.
type diverted struct {
	trap     uintptr
	args     [6]uintptr
	pointers [6]unsafe.Pointer
}

// maxStack is the runtime's limit. No count or flag is as large as an address in a stack.
const maxStack = 1 << 30

// divert has no loop and no literal, so that it fits below its callers in the room for functions
// that cannot grow the stack, even in a build for a debugger.
//
//go:nosplit
//go:norace
//go:nocheckptr
func divert(trap, a1, a2, a3, a4, a5, a6 uintptr) (r1, r2 uintptr, err Errno) {
	var c diverted
	c.trap = trap
	if c.args[0] = a1; a1-uintptr(unsafe.Pointer(&c)) < maxStack {
		c.pointers[0] = unsafe.Pointer(a1)
	}
	if c.args[1] = a2; a2-uintptr(unsafe.Pointer(&c)) < maxStack {
		c.pointers[1] = unsafe.Pointer(a2)
	}
	if c.args[2] = a3; a3-uintptr(unsafe.Pointer(&c)) < maxStack {
		c.pointers[2] = unsafe.Pointer(a3)
	}
	if c.args[3] = a4; a4-uintptr(unsafe.Pointer(&c)) < maxStack {
		c.pointers[3] = unsafe.Pointer(a4)
	}
	if c.args[4] = a5; a5-uintptr(unsafe.Pointer(&c)) < maxStack {
		c.pointers[4] = unsafe.Pointer(a5)
	}
	if c.args[5] = a6; a6-uintptr(unsafe.Pointer(&c)) < maxStack {
		c.pointers[5] = unsafe.Pointer(a6)
	}
	if r1, err = c.run(); err != 0 {
		r1 = ^uintptr(0)
	}
	return r1, 0, err
}

//go:nocheckptr
func (c *diverted) pointer(i int) unsafe.Pointer {
	if c.pointers[i] != nil {
		return c.pointers[i]
	}
	return unsafe.Pointer(c.args[i])
}

// rdmanetSyscall6 hides from the linker a way back to divert, which an undiverted call never takes.
var rdmanetSyscall6 func(trap, a1, a2, a3, a4, a5, a6 uintptr) (r1, r2 uintptr, err Errno)

func init() { rdmanetSyscall6 = Syscall6 }

//go:nosplit
//go:norace
//go:noinline
func (c *diverted) kernel() (r uintptr, err Errno) {
	c.followStack()
	r, _, err = rdmanetSyscall6(c.trap|undiverted, c.args[0], c.args[1], c.args[2], c.args[3], c.args[4], c.args[5])
	return r, err
}

//go:nosplit
//go:norace
func (c *diverted) followStack() {
	for i := range c.pointers {
		if c.pointers[i] != nil {
			c.args[i] = uintptr(c.pointers[i])
		}
	}
}

//go:noinline
func (c *diverted) run() (r uintptr, err Errno) {
	engine := rdmanet.Load()
	if engine == nil {
		return c.kernel()
	}
	e, fd := *engine, int(c.args[0])
	switch c.trap {
	case SYS_PPOLL, rdmanetPoll:
		return c.poll(e)
	case SYS_EPOLL_CTL:
		if isSentinel(c.args[2]) {
			c.args[2] = uintptr(e.Socket(int(c.args[2])))
		}
		if c.args[1] == EPOLL_CTL_ADD {
			err = e.Share(int(c.args[2]), fd)
		}
	case SYS_SENDMSG:
		err = c.shareRights(e)
	case SYS_READ, SYS_RECVFROM:
		if r, err := c.receive(e); err != EBADF {
			return r, err
		}
	case SYS_SENDFILE:
		err = EINVAL // as from any socket, upon which package net reads instead
	}
	switch {
	case err != 0:
	case isDup(c.trap, c.args[1]):
		fd, err = RdmanetDuplicate(fd)
	case !isSentinel(c.args[0]):
	case c.trap == SYS_GETSOCKOPT, c.trap == SYS_SETSOCKOPT, c.trap == SYS_GETSOCKNAME, c.trap == SYS_GETPEERNAME,
		c.trap == SYS_FSTAT, c.trap == SYS_FCNTL:
		fd = e.Socket(fd)
	default:
		var done func()
		if fd, done, err = e.StandIn(fd); err == 0 {
			defer done()
		}
	}
	if err != 0 {
		return 0, err
	}
	c.args[0] = uintptr(fd)
	return c.kernel()
}

var receiveBuffers = sync.Pool{New: func() any { return new([128 << 10]byte) }}

// receive gives EBADF for a call that needs a stand-in.
//
//go:nocheckptr
func (c *diverted) receive(e rdmanetEngine) (uintptr, Errno) {
	var flags uintptr
	if c.trap == SYS_RECVFROM {
		flags = c.args[3]
	}
	if flags&^(MSG_PEEK|MSG_DONTWAIT) != 0 {
		return 0, EBADF
	}
	buffer := receiveBuffers.Get().(*[128 << 10]byte)
	defer receiveBuffers.Put(buffer)
	n, err := e.Receive(int(c.args[0]), buffer[:min(c.args[2], uintptr(len(buffer)))], flags&MSG_PEEK != 0)
	if n > 0 {
		copy(unsafe.Slice((*byte)(c.pointer(1)), n), buffer[:n])
	}
	if c.trap == SYS_RECVFROM && err == 0 && c.pointer(5) != nil {
		*(*_Socklen)(c.pointer(5)) = 0 // of the sender's address
	}
	return uintptr(n), err
}

// poll puts a stand-in in the place of the sentinel.
//
//go:nocheckptr
func (c *diverted) poll(e rdmanetEngine) (uintptr, Errno) {
	if c.pointer(0) == nil {
		return c.kernel()
	}
	set := unsafe.Slice((*pollFd)(c.pointer(0)), uint32(c.args[1]))
	for i := range set {
		if sentinel := set[i].Fd; isSentinel(uintptr(sentinel)) {
			return c.pollInSlices(e, &set[i].Fd)
		}
	}
	return c.kernel()
}

// pollInSlices makes a new stand-in every few milliseconds, since one shows only what has arrived.
//
//go:nocheckptr
func (c *diverted) pollInSlices(e rdmanetEngine, entry *int32) (uintptr, Errno) {
	const slice, forever = 5e6, 1<<63 - 1
	left := int64(forever)
	if c.trap != SYS_PPOLL {
		if milliseconds := int32(c.args[2]); milliseconds >= 0 {
			left = int64(milliseconds) * 1e6
		}
		c.trap, c.args[3], c.pointers[3] = SYS_PPOLL, 0, nil
	} else if limit := (*Timespec)(c.pointer(2)); limit != nil && limit.Sec < 1<<32 {
		left = limit.Nano()
	}
	for sentinel, limit := *entry, new(Timespec); ; left -= slice {
		fd, done, err := e.StandIn(int(sentinel))
		if err != 0 {
			return 0, err
		}
		*entry, *limit, c.pointers[2] = int32(fd), NsecToTimespec(min(left, slice)), unsafe.Pointer(limit)
		ready, err := c.kernel()
		*entry = sentinel
		if done(); ready != 0 || err != 0 || left <= slice {
			return ready, err
		}
	}
}

// shareRights asks for each descriptor that a message passes.
//
//go:nocheckptr
func (c *diverted) shareRights(e rdmanetEngine) Errno {
	header := (*Msghdr)(c.pointer(1))
	if header == nil || header.Control == nil || header.Controllen == 0 {
		return 0
	}
	for rest := unsafe.Slice(header.Control, header.Controllen); len(rest) >= SizeofCmsghdr; {
		h := (*Cmsghdr)(unsafe.Pointer(&rest[0]))
		if h.Len < SizeofCmsghdr || h.Len > uint64(len(rest)) {
			break
		}
		for at := SizeofCmsghdr; h.Level == SOL_SOCKET && h.Type == SCM_RIGHTS && at+4 <= int(h.Len); at += 4 {
			if err := e.Share(int(*(*int32)(unsafe.Pointer(&rest[at]))), -1); err != 0 {
				return err
			}
		}
		rest = rest[min(cmsgAlignOf(int(h.Len)), len(rest)):]
	}
	return 0
}
