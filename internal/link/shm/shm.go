// Package shm links two processes on one host. Their session is a Unix
// socket, and their links are slices of an arena: a few large sealed memfds.
package shm

import (
	"syscall"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// Transport implements [link.Transport] within a network namespace. Its doors are
// abstract sockets.
type Transport struct {
	memory
	Budget *budget.Budget
}

// Folder implements [link.Transport] between network namespaces. Its doors are sockets
// in the folder that the settings name.
type Folder struct {
	memory
	Budget *budget.Budget
}

type memory struct{}

// Kind implements [link.Transport].
func (memory) Kind() transport.Kind { return transport.SharedMemory }

// RingSize holds a burst of several large writes and still fits, with the buffers on
// both ends, in a core's second-level cache.
func (memory) RingSize() ringbuf.Size { return 512 << 10 }

// Locate implements [link.Transport]. Shared memory never leaves the host, so no
// route binds it.
func (Transport) Locate(_ syscall.RawConn, t sock.Target, _ *settings.Settings) (link.Address, error) {
	if !t.Local {
		return link.Address{}, link.ErrUnused
	}
	return link.Address{Remote: t.Addr, Namespace: t.Namespace}, nil
}
