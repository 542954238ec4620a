package sock

import (
	"cmp"
	"errors"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
)

// A stand-in is one end of a pair of Unix stream sockets, which is put in the state of a
// stream, given to a function, and closed.
type standIn struct{ near, far int }

func newStandIn() (*standIn, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	return &standIn{fds[0], fds[1]}, os.NewSyscallError("socketpair", err)
}

// newAbortedStandIn uses that a Unix socket which is closed with unread input resets its peer.
func newAbortedStandIn() (*standIn, error) {
	syscall.ForkLock.RLock() // a child would keep the far end open until its exec
	defer syscall.ForkLock.RUnlock()
	s, err := newStandIn()
	if err != nil {
		return nil, err
	}
	_, err = unix.Write(s.near, []byte{0})
	if _ = unix.Close(s.far); err != nil {
		_ = unix.Close(s.near)
	}
	s.far = -1
	return s, os.NewSyscallError("write", err)
}

func (s *standIn) close() {
	if _ = unix.Close(s.near); s.far >= 0 {
		_ = unix.Close(s.far)
	}
}

// ShowInput calls f with a socket that holds input, or as much of it as fits. The ending
// follows only all of it, and a reset only an empty one.
func ShowInput(input []byte, ending Ending, f func(fd uintptr) bool) (o Outcome, err error) {
	open := newStandIn
	if ending == Aborted && len(input) == 0 {
		open = newAbortedStandIn
	}
	s, err := open()
	if err != nil {
		return o, err
	}
	defer s.close()
	shown := 0
	if len(input) > 0 {
		if shown, err = unix.Write(s.far, input); err != nil {
			return o, os.NewSyscallError("write", err)
		}
	}
	if ending == Ended && shown == len(input) {
		if err := unix.Shutdown(s.far, unix.SHUT_WR); err != nil {
			return o, os.NewSyscallError("shutdown", err)
		}
	}
	if o.Done = f(uintptr(s.near)); shown > 0 {
		left, err := unix.IoctlGetInt(s.near, unix.SIOCINQ)
		if err != nil {
			return o, os.NewSyscallError("ioctl", err)
		}
		o.Taken = shown - left
	}
	if s.far >= 0 {
		err = s.collect(&o)
	}
	return o, err
}

// ShowRoom calls f with a socket that takes at most room bytes, or a few KiB if that is more.
// With no room it takes none.
func ShowRoom(room int, f func(fd uintptr) bool) (o Outcome, err error) {
	s, err := newStandIn()
	if err != nil {
		return o, err
	}
	defer s.close()
	// The kernel doubles the size, and goes beyond that by up to half.
	err = os.NewSyscallError("setsockopt", unix.SetsockoptInt(s.near, unix.SOL_SOCKET, unix.SO_SNDBUF, max(room, 0)/3))
	switch room {
	case NoWrites:
		err = cmp.Or(err, os.NewSyscallError("shutdown", unix.Shutdown(s.near, unix.SHUT_WR)))
	case 0:
		err = cmp.Or(err, s.fill())
	}
	if err != nil {
		return o, err
	}
	if o.Done = f(uintptr(s.near)); room > 0 {
		err = s.collect(&o)
	}
	return o, err
}

func (s *standIn) fill() error {
	for filler := make([]byte, 8<<10); ; {
		if _, err := unix.Write(s.near, filler); errors.Is(err, unix.EAGAIN) {
			return nil
		} else if err != nil {
			return os.NewSyscallError("write", err)
		}
	}
}

// collect takes what has been written to the stand-in.
func (s *standIn) collect(o *Outcome) error {
	size, err := unix.IoctlGetInt(s.far, unix.SIOCINQ)
	if err != nil {
		return os.NewSyscallError("ioctl", err)
	}
	for o.Written = make([]byte, 0, size+1); !o.Shut; {
		n, err := unix.Read(s.far, o.Written[len(o.Written):size+1])
		if errors.Is(err, unix.EAGAIN) {
			break
		} else if err != nil {
			return os.NewSyscallError("read", err)
		}
		o.Written, o.Shut = o.Written[:len(o.Written)+n], n == 0
	}
	return nil
}

// RoomOf returns how many bytes a write would take for certain, or [NoWrites].
func RoomOf(c *net.TCPConn) int {
	const sendBuffer, queued, least = 3, 5, 1 << 10 // the first two are SK_MEMINFO_*
	room := NoWrites
	_ = poll(c, unix.POLLOUT, func(fd int, found int16) {
		switch {
		case found&unix.POLLHUP != 0:
		case found&unix.POLLOUT == 0:
			room = 0
		default:
			room = least
			// The kernel counts its own overhead too. [HasRoom] explains the call.
			if memory, err := unix.GetsockoptICMPv6Filter(fd, unix.SOL_SOCKET, unix.SO_MEMINFO); err == nil {
				room = max(room, (int(memory.Data[sendBuffer])-int(memory.Data[queued]))/2)
			}
			if unsent, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT); unsent > 0 {
				room = min(room, max(least, unsent/2))
			}
		}
	})
	return room
}

// AwaitRoom waits until a write would not block, or the socket's write deadline has passed.
func AwaitRoom(c *net.TCPConn) {
	raw, _ := c.SyscallConn() // fails for a nil socket only
	_ = raw.Write(func(uintptr) bool { return RoomOf(c) != 0 })
}

// LingerOf returns a socket's SO_LINGER as SetLinger takes it.
func LingerOf(fd uintptr) int {
	if l, err := unix.GetsockoptLinger(int(fd), unix.SOL_SOCKET, unix.SO_LINGER); err == nil && l.Onoff != 0 {
		return int(l.Linger)
	}
	return -1
}
