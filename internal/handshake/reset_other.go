//go:build !linux

package handshake

import "net"

// wasReset is not needed where no door opens.
func wasReset(*net.TCPConn) bool { return false }
