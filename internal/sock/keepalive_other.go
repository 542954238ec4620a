//go:build !linux

package sock

import (
	"net"
	"time"
)

// KeepAliveOf fails.
func KeepAliveOf(*net.TCPConn) (KeepAlive, error) { return KeepAlive{}, Unsupported }

// SetKeepAlive does nothing.
func SetKeepAlive(*net.TCPConn, KeepAlive) {}

// Unanswered knows of no probe.
func Unanswered(*net.TCPConn) (silence time.Duration, unanswered bool) { return 0, false }
