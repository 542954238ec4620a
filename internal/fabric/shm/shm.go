// Package shm is the link between two processes on one host: a sealed memfd,
// passed through an abstract Unix socket, that holds both rings.
package shm

import (
	"math/bits"
	"os"

	"github.com/go-rdma/rdma/internal/transport"
)

// Fabric is the shared-memory transport.
type Fabric struct{}

// Transport implements [fabric.Fabric].
func (Fabric) Transport() transport.Kind { return transport.SharedMemory }

// FileID names shared memory between the two ends of a link.
type FileID uint64

// Page is the number of a page within a Memory.
type Page int64

var pageShift = bits.TrailingZeros(uint(os.Getpagesize()))

// PageOf returns the page that holds the byte at offset.
func PageOf(offset int64) Page { return Page(offset >> (pageShift & 63)) }

// Offset returns where the page starts.
func (p Page) Offset() int64 { return int64(p) << pageShift }

// MaxUnclaimed bounds the descriptors that a peer can make this process hold. Any
// more that it sends before they are mapped or declined are dropped.
const MaxUnclaimed = 64
