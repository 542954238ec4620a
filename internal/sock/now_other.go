//go:build !linux

package sock

import "net"

// No stream has a link on this system, so none needs these.

// ReadNow reads nothing.
func ReadNow(*net.TCPConn, []byte) (int, error) { return 0, nil }

// PeekNow sees nothing.
func PeekNow(*net.TCPConn, []byte) (int, error) { return 0, nil }

// WriteNow fails.
func WriteNow(*net.TCPConn, []byte) (int, error) { return 0, Unsupported }

// InputOf knows nothing.
func InputOf(*net.TCPConn) Input { return Input{} }

// HasRoom knows of none.
func HasRoom(*net.TCPConn) bool { return false }

// Discard does nothing.
func Discard(*net.TCPConn) int { return 0 }

// HealthOf knows nothing.
func HealthOf(*net.TCPConn) Health { return Health{} }

// Watcher watches nothing.
type Watcher struct {
	Socket *net.TCPConn
	Ready  func()
}

// IsWatchers reports false.
func IsWatchers(int) bool { return false }

// Arm does nothing.
func (*Watcher) Arm() {}

// Close does nothing.
func (*Watcher) Close() {}
