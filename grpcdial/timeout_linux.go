package grpcdial

import (
	"math"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// serverTimeout is the default Timeout of a gRPC server's keepalive.
const serverTimeout = 20 * time.Second

// setDefaultUserTimeout leaves a value that c has from its listener. Like gRPC, it serves a
// socket that refuses the option, as one of Multipath TCP does.
func setDefaultUserTimeout(c syscall.Conn) {
	raw, err := c.SyscallConn()
	if err != nil {
		return
	}
	_ = raw.Control(func(fd uintptr) {
		if set, err := unix.GetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT); err == nil && set == 0 {
			_ = setUserTimeout(fd, serverTimeout)
		}
	})
}

func setUserTimeout(fd uintptr, timeout time.Duration) error {
	return unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(timeout.Milliseconds(), math.MaxInt32)))
}
