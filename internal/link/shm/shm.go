// Package shm links two processes on one host. Their session is an abstract Unix
// socket, and their links are slices of an arena: a few large sealed memfds.
package shm

import (
	"syscall"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// Transport implements [link.Transport].
type Transport struct{}

// Kind implements [link.Transport].
func (Transport) Kind() transport.Kind { return transport.SharedMemory }

// RingSize holds a burst of several large writes and still fits, with the buffers on
// both ends, in a core's second-level cache.
func (Transport) RingSize() ringbuf.Size { return 512 << 10 }

var errNotLocal = reason.New(reason.NoRoute, "the address is not on this host")

// Locate implements [link.Transport]. Shared memory never leaves the host, so no
// route binds it.
func (Transport) Locate(_ syscall.RawConn, t sock.Target, _ *settings.Settings) (link.Address, error) {
	if !t.Local {
		return link.Address{}, errNotLocal
	}
	return link.Address{Remote: t.Addr}, nil
}
