//go:build !linux

package sock

import (
	"net"
	"net/netip"
	"runtime"
	"syscall"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
)

// Unsupported is why this system has no doors.
var Unsupported = reason.New(reason.Unsupported, "this is "+runtime.GOOS)

// Binding returns a reason why a listener cannot have doors.
func Binding(*net.TCPListener) (fabric.Binding, error) { return fabric.Binding{}, Unsupported }

// LookUp fails.
func LookUp(Flow) (Way, error) { return Way{}, Unsupported }

// Hops fails.
func Hops(Flow) ([]Hop, error) { return nil, Unsupported }

// LinkOf fails.
func LinkOf(LinkIndex) (Link, error) { return Link{}, Unsupported }

// FlowOf fails.
func FlowOf(syscall.RawConn, fabric.Ends) (Flow, error) { return Flow{}, Unsupported }

// StateOf fails.
func StateOf(*net.TCPConn) (State, error) { return State{}, Unsupported }

// Arrival knows nothing.
func Arrival(*net.TCPConn) LinkIndex { return 0 }

// CheckDialer fails.
func CheckDialer(syscall.RawConn) error { return Unsupported }

// Bind fails.
func Bind(syscall.RawConn, netip.AddrPort) (netip.AddrPort, error) {
	return netip.AddrPort{}, Unsupported
}

// ResetOnClose does nothing.
func ResetOnClose(syscall.RawConn) (undo func()) { return func() {} }

// Peek fails.
func Peek(*net.TCPConn, []byte, int) (int, error) { return 0, Unsupported }

// Discard does nothing.
func Discard(*net.TCPConn) {}

// AwaitInput reports that it cannot wait.
func AwaitInput(syscall.Conn) bool { return false }

// HealthOf knows nothing.
func HealthOf(*net.TCPConn) Health { return Health{} }

// EphemeralPorts returns zero: no port is ever bound here.
func EphemeralPorts() int { return 0 }

// QueueLink fails.
func QueueLink(Queue) (LinkIndex, error) { return 0, Unsupported }

// HasQueues knows of none.
func HasQueues(LinkIndex) bool { return false }
