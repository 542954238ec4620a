package grpcdial

import (
	"cmp"
	"fmt"
	"strings"
	"syscall"
	"time"
)

// UserTimeout returns a Control function, for a [net.Dialer] or a [net.ListenConfig],
// that ends a connection whose bytes the peer's host has not acknowledged for so long.
//
// gRPC sets that limit, TCP_USER_TIMEOUT, only on a [*net.TCPConn]: to the Timeout of
// its keepalive parameters, which is 20 s by default, in every server and in a client
// that has such parameters. [Listen] and [NewListener] set that default. Neither a listener
// nor a dialer is shown the parameters, so this is for a server with another Timeout, and
// for a client that has any. Like gRPC's, it has an effect only on Linux.
func UserTimeout(timeout time.Duration) func(network, address string, c syscall.RawConn) error {
	return func(network, _ string, c syscall.RawConn) error {
		if !strings.HasPrefix(network, "tcp") {
			return nil
		}
		// Multipath TCP refuses the option, and package net then tries again with TCP.
		var refused error
		err := c.Control(func(fd uintptr) { refused = setUserTimeout(fd, timeout) })
		if err = cmp.Or(err, refused); err != nil {
			return fmt.Errorf("grpcdial: setting TCP_USER_TIMEOUT to %v: %w", timeout, err)
		}
		return nil
	}
}
