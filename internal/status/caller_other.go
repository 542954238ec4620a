//go:build !linux

package status

import "net"

func isOperator(*net.UnixConn) bool { return false }
