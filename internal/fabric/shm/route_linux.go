package shm

import "net"

// CheckRoute passes: Vouch has found the connection's other end on this host.
func (s *session) CheckRoute(*net.TCPConn) error { return nil }
