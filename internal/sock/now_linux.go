package sock

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"

	"golang.org/x/sys/unix"
)

// The calls here never wait, and take no account of deadlines.

// ReadNow reads what has arrived. It gives zero and no error if nothing has.
func ReadNow(c *net.TCPConn, p []byte) (n int, err error) {
	closed := control(c, func(fd int) { n, err = unix.Read(fd, p) })
	switch {
	case errors.Is(err, unix.EAGAIN):
		return 0, nil
	case closed != nil || err != nil:
		return 0, cmp.Or(closed, os.NewSyscallError("read", err))
	case n == 0:
		return 0, io.EOF
	}
	return n, nil
}

// WriteNow writes as much as there is room for.
func WriteNow(c *net.TCPConn, p []byte) (n int, err error) {
	closed := control(c, func(fd int) { n, err = unix.SendmsgN(fd, p, nil, nil, unix.MSG_NOSIGNAL) })
	if errors.Is(err, unix.EAGAIN) {
		return 0, nil
	}
	return max(n, 0), cmp.Or(closed, os.NewSyscallError("write", err))
}

func poll(c *net.TCPConn, events int16, then func(fd int, found int16)) error {
	return control(c, func(fd int) {
		polled := []unix.PollFd{{Fd: int32(fd), Events: events}}
		for _, err := unix.Poll(polled, 0); errors.Is(err, unix.EINTR); {
			_, err = unix.Poll(polled, 0)
		}
		then(fd, polled[0].Revents)
	})
}

// InputOf looks at what waits to be read. Unlike a peek it leaves an error in place.
func InputOf(c *net.TCPConn) (in Input) {
	err := poll(c, unix.POLLIN|unix.POLLRDHUP, func(fd int, found int16) {
		if found != 0 {
			n, _ := unix.IoctlGetInt(fd, unix.SIOCINQ)
			in = Input{Data: n > 0, FIN: found&unix.POLLRDHUP != 0, Reset: found&unix.POLLERR != 0}
		}
	})
	in.Reset = in.Reset || err != nil
	return in
}

// HasRoom reports whether a short write would be taken whole.
func HasRoom(c *net.TCPConn) (room bool) {
	_ = poll(c, unix.POLLOUT, func(_ int, found int16) { room = found == unix.POLLOUT })
	return room
}

// Discard throws away what waits to be read, and returns how much that was. On TCP,
// MSG_TRUNC copies nothing.
func Discard(c *net.TCPConn) (n int) {
	_ = control(c, func(fd int) {
		if got, _, errno := unix.Syscall6(unix.SYS_RECVFROM, uintptr(fd), 0, 1<<30, unix.MSG_TRUNC|unix.MSG_DONTWAIT, 0, 0); errno == 0 {
			n = int(got)
		}
	})
	return n
}

// HealthOf reports on a connection. One that has been closed here is Closed.
func HealthOf(c *net.TCPConn) Health {
	h := Health{Closed: true}
	_ = control(c, func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.State != unix.BPF_TCP_CLOSE {
			h = Health{InFlight: info.Unacked > 0}
			h.Unacked, _ = unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		}
	})
	return h
}
