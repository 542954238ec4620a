package rdmanet

import (
	"cmp"
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/reason"
)

// Info describes a connection at one moment.
type Info struct {
	// Transport is what carries the bytes, or has been agreed on for the next ones.
	Transport Transport
	// Reason says why nothing faster is in use, and what to do about it. It is
	// nil on RDMA and shared memory.
	Reason error
	// Code is the stable name of Reason's kind, or empty.
	Code ReasonCode

	// Device names the RDMA device in use.
	Device string
	// RingSize is the buffer for each direction in bytes, or zero on TCP.
	RingSize int

	// Moved says that the connection is on TCP, and has been on a faster transport.
	Moved bool
	// Stall is how long the stream stood still before that move.
	Stall time.Duration
	// Returns counts the times that it has come back after a move.
	Returns int
}

var errUnmanaged = reason.New(reason.Unmanaged, "rdmanet did not make this connection")

// Inspect describes a connection. It sees through any wrapper that passes on the
// connection's addresses, such as TLS. One that rdmanet did not make is reported
// as TCP, with [ReasonUnmanaged].
//
// While the two ends have yet to agree on the path, or it is unclear whether a path has
// failed or the peer has exited, Inspect waits: as a rule microseconds, and at most
// for a few steps of [Config.SetupTimeout].
func Inspect(c net.Conn) Info {
	if c == nil {
		return InspectAddrs(nil, nil)
	}
	_, bare := c.(*net.TCPConn)
	return lookUp(c.LocalAddr(), c.RemoteAddr(), bare)
}

// InspectAddrs is [Inspect] for code that has only the addresses of an open
// connection, as a handler does.
func InspectAddrs(local, remote net.Addr) Info { return lookUp(local, remote, false) }

func lookUp(local, remote net.Addr, exact bool) Info {
	var status ledger.Status
	var ok bool
	bubble.Avoid(func() { status, ok = ledger.Process.Lookup(local, remote, exact) })
	if !ok {
		status.Why = cmp.Or(ledger.Process.Hidden(local), errUnmanaged)
	}
	return infoOf(status)
}

func infoOf(s ledger.Status) Info {
	info := Info{
		Transport: Transport(s.Transport), Device: s.Device, RingSize: int(s.RingSize),
		Moved: s.Moved, Stall: s.Stall, Returns: s.Returns,
	}
	if s.Why != nil {
		info.Reason, info.Code = s.Why, ReasonCode(s.Why.Code)
	}
	return info
}
