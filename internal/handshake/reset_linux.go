package handshake

import (
	"errors"
	"net"
	"syscall"
)

// wasReset reports whether the connection is over. It leaves the error for Read.
func wasReset(tcp *net.TCPConn) (reset bool) {
	if raw, err := tcp.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			_, err := syscall.Getpeername(int(fd))
			reset = errors.Is(err, syscall.ENOTCONN)
		})
	}
	return reset
}
