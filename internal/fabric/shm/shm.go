// Package shm is the link between two processes on one host: a sealed memfd,
// passed through an abstract Unix socket, that holds both rings.
package shm

import "github.com/go-rdma/rdma/internal/transport"

// Fabric is the shared-memory transport.
type Fabric struct{}

// Transport implements [fabric.Fabric].
func (Fabric) Transport() transport.Kind { return transport.SharedMemory }

// FileID names shared memory between the two ends of a link.
type FileID uint64

// MaxUnclaimed bounds the descriptors that a peer can make this process hold. Any
// more that it sends before they are mapped or declined are dropped.
const MaxUnclaimed = 64
