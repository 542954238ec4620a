//go:build !linux

package sock

import (
	"net"
	"net/netip"
	"runtime"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/wire"
)

// Unsupported is why this system has no doors.
var Unsupported = reason.New(reason.Unsupported, "this is "+runtime.GOOS)

// BindingOf returns a reason why a listener cannot have doors.
func BindingOf(net.Addr, syscall.RawConn) (Binding, error) { return Binding{}, Unsupported }

// LookUp fails.
func LookUp(Flow) (Way, error) { return Way{}, Unsupported }

// Hops fails.
func Hops(Flow) ([]Hop, error) { return nil, Unsupported }

// LinkOf fails.
func LinkOf(LinkIndex) (Link, error) { return Link{}, Unsupported }

// FlowOf fails.
func FlowOf(syscall.RawConn, wire.Ends) (Flow, error) { return Flow{}, Unsupported }

// StateOf fails.
func StateOf(*net.TCPConn) (State, error) { return State{}, Unsupported }

// Arrival knows nothing.
func Arrival(*net.TCPConn) LinkIndex { return 0 }

// CheckDevice fails.
func CheckDevice(syscall.RawConn) error { return Unsupported }

// Preparation knows of none.
func Preparation(syscall.RawConn) (bound netip.AddrPort, fastOpen bool) { return bound, false }

// NamespaceOf knows only the process's own.
func NamespaceOf(syscall.RawConn) Namespace { return Home }

// Within calls f.
func (Namespace) Within(_ syscall.RawConn, f func()) error {
	f()
	return nil
}

// CountFrom fails.
func CountFrom(netip.AddrPort) (int, error) { return 0, Unsupported }

// LimitUnsent does nothing.
func LimitUnsent(*net.TCPConn, int, int) bool { return false }

// ProgressOf knows of none.
func ProgressOf(*net.TCPConn) Progress { return Progress{} }

// IsUntouched cannot tell.
func IsUntouched(*net.TCPConn) bool { return false }

// AwaitInput reports that it cannot wait.
func AwaitInput(syscall.Conn) bool { return false }

// AwaitQueued knows of no connection.
func AwaitQueued(*net.TCPListener, time.Duration) bool { return false }

// QueueLink fails.
func QueueLink(Queue) (LinkIndex, error) { return 0, Unsupported }

// HasQueues knows of none.
func HasQueues(LinkIndex) bool { return false }
