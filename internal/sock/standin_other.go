//go:build !linux

package sock

import "net"

// ShowInput fails.
func ShowInput([]byte, Ending, func(uintptr) bool) (Outcome, error) { return Outcome{}, Unsupported }

// ShowRoom fails.
func ShowRoom(int, func(uintptr) bool) (Outcome, error) { return Outcome{}, Unsupported }

// RoomOf knows of none.
func RoomOf(*net.TCPConn) int { return 0 }

// AwaitRoom does not wait.
func AwaitRoom(*net.TCPConn) {}

// LingerOf returns the default.
func LingerOf(uintptr) int { return -1 }
