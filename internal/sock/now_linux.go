package sock

import (
	"net"

	"golang.org/x/sys/unix"
)

// ReaderOfArrived returns a function that reads what has arrived on c and never
// waits. It gives zero if there is nothing, and whenever only Read can tell what
// comes next. One goroutine at a time calls it.
func ReaderOfArrived(c *net.TCPConn) func([]byte) int {
	raw, err := c.SyscallConn()
	if err != nil {
		return nil
	}
	var buf []byte
	var n int
	read := func(fd uintptr) bool {
		n, _ = unix.Read(int(fd), buf)
		return true
	}
	return func(p []byte) int {
		buf, n = p, 0
		_ = raw.Read(read)
		buf = nil
		return max(n, 0)
	}
}

// InFlight reports whether c has segments on the network that the peer's kernel has
// yet to acknowledge. Output that waits with none in flight waits for the peer to read.
func InFlight(c *net.TCPConn) (inFlight bool) {
	_ = control(c, func(fd int) {
		info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO)
		inFlight = err == nil && info.Unacked > 0
	})
	return inFlight
}
