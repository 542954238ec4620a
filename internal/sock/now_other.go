//go:build !linux

package sock

import "net"

// ReaderOfArrived returns nil.
func ReaderOfArrived(*net.TCPConn) func([]byte) int { return nil }

// InFlight knows nothing.
func InFlight(*net.TCPConn) bool { return false }
