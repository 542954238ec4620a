//go:build !linux

package grpcdial

import "net"

// Only on Linux does gRPC treat a *net.TCPConn better than another connection.

func dialed(c net.Conn) net.Conn   { return c }
func accepted(c net.Conn) net.Conn { return c }
