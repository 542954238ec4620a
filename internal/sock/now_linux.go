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
func ReadNow(c *net.TCPConn, p []byte) (int, error) {
	return readWith(c, func(fd int) (int, error) { return unix.Read(fd, p) })
}

// PeekNow is ReadNow that takes nothing.
func PeekNow(c *net.TCPConn, p []byte) (int, error) {
	return readWith(c, func(fd int) (n int, err error) {
		n, _, err = unix.Recvfrom(fd, p, unix.MSG_PEEK)
		return n, err
	})
}

func readWith(c *net.TCPConn, read func(fd int) (int, error)) (n int, err error) {
	closed := control(c, func(fd int) { n, err = read(fd) })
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
			if found&(unix.POLLRDHUP|unix.POLLERR) == unix.POLLRDHUP {
				n = dataBeforeFIN(fd, n)
			}
			in = Input{Data: n > 0, FIN: found&unix.POLLRDHUP != 0, Reset: found&unix.POLLERR != 0}
		}
	})
	in.Reset = in.Reset || err != nil
	return in
}

// dataBeforeFIN corrects SIOCINQ, which on Multipath TCP gives one for a FIN alone. Go's
// listeners are of that kind by default.
func dataBeforeFIN(fd, waiting int) int {
	if waiting == 1 {
		waiting, _, _ = unix.Recvfrom(fd, make([]byte, 1), unix.MSG_PEEK|unix.MSG_DONTWAIT)
	}
	return max(waiting, 0)
}

// HasRoom reports whether a short write would be taken whole.
func HasRoom(c *net.TCPConn) (room bool) {
	const sendBuffer, queued, short = 3, 5, 1 << 10 // the first two are SK_MEMINFO_*
	_ = poll(c, unix.POLLOUT, func(fd int, found int16) {
		// POLLOUT takes a third of the buffer, which a bulk writer may never see free.
		// Package unix has no call for SO_MEMINFO. That of an ICMPv6 filter reads eight words.
		if room = found == unix.POLLOUT; found == 0 {
			memory, err := unix.GetsockoptICMPv6Filter(fd, unix.SOL_SOCKET, unix.SO_MEMINFO)
			room = err == nil && memory.Data[queued]+short < memory.Data[sendBuffer]
		}
	})
	return room
}

// LimitUnsent changes TCP_NOTSENT_LOWAT, if it has the old value, and reports whether it has.
// Zero is the system's default.
func LimitUnsent(c *net.TCPConn, old, bytes int) (done bool) {
	_ = control(c, func(fd int) {
		now, err := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT)
		// Multipath TCP gives the default itself, which reads as -1.
		done = err == nil && max(now, 0) == old && unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, bytes) == nil
	})
	return done
}

// ProgressOf returns a connection's byte counts.
func ProgressOf(c *net.TCPConn) (p Progress) {
	_ = control(c, func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil {
			p = Progress{AtLeast: info.Bytes_received + info.Bytes_acked, AtMost: info.Bytes_received + max(info.Bytes_acked, info.Bytes_sent)}
		}
	})
	return p
}

// IsUntouched reports whether an accepted connection is known to have had no byte read or written.
func IsUntouched(c *net.TCPConn) (untouched bool) {
	_ = control(c, func(fd int) {
		// Input that comes between the looks would hide as much that has been read.
		for range 8 {
			before, _ := unix.IoctlGetInt(fd, unix.SIOCINQ)
			info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
			if err != nil {
				return
			}
			if waiting, _ := unix.IoctlGetInt(fd, unix.SIOCINQ); waiting == before {
				if info.State == unix.BPF_TCP_CLOSE_WAIT {
					waiting = dataBeforeFIN(fd, waiting) + 1
				}
				untouched = info.State != unix.BPF_TCP_CLOSE && info.Bytes_received == uint64(waiting) && info.Bytes_sent == 0 && info.Notsent_bytes == 0
				return
			}
		}
	})
	return untouched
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
			h = Health{InFlight: info.Unacked > 0, Unsent: int(info.Notsent_bytes)}
			h.Unacked, _ = unix.IoctlGetInt(fd, unix.SIOCOUTQ)
		}
	})
	return h
}
