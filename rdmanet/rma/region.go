package rma

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/go-rdma/rdma/internal/memfd"
	"github.com/go-rdma/rdma/internal/tasks"
)

// Region is memory that can be exposed to peers. It is also the fastest place for
// the local buffer of a large Put, Get or Send. It lies outside the Go heap, and
// stays until it is closed.
type Region struct {
	memory *memfd.Memory
	size   int
	users  atomic.Int64 // the program, each exposure, and each put from it that is being written

	// fencing is held while pages are fenced, and for reading while an exposure is
	// made. It comes before the locks of endpoints and of the region.
	fencing sync.RWMutex
	fences  atomic.Uint32 // the generation
	closing sync.Once

	mu        sync.Mutex
	closed    bool
	exposures map[*exposure]struct{}
	pinnedBy  map[*device]struct{} // as a local buffer
	// Atomics are done either by processors or by one card.
	byProcessor bool
	card        string
	offloaded   int // exposures
}

// Allocate returns a region of size bytes, all zero.
func Allocate(size int) (*Region, error) {
	if size <= 0 || size > math.MaxInt-wordSize {
		return nil, fmt.Errorf("%w: a region of %d bytes; want at least one", ErrOutOfRange, size)
	}
	memory, err := memfd.New(padded(size))
	if err != nil {
		return nil, fmt.Errorf("rma: allocating %d bytes: %w", size, err)
	}
	r := &Region{memory: memory, size: size, exposures: map[*exposure]struct{}{}, pinnedBy: map[*device]struct{}{}}
	r.users.Store(1)
	regions.add(r)
	return r, nil
}

const wordSize = 8

// padded rounds a size up to whole words, the unit of a card's atomics.
func padded(size int) int { return (size + wordSize - 1) &^ (wordSize - 1) }

// Bytes returns the region's memory. Using it after Close crashes the program.
func (r *Region) Bytes() []byte { return r.memory.Bytes[:r.size:r.size] }

// Close revokes the region's keys, all at once and within about a second, and frees
// it. No request may still have a buffer in it. A second Close does nothing.
func (r *Region) Close() error {
	r.closing.Do(r.close)
	return nil
}

func (r *Region) close() {
	r.mu.Lock()
	r.closed = true
	exposures, devices := slices.Collect(maps.Keys(r.exposures)), slices.Collect(maps.Keys(r.pinnedBy))
	r.mu.Unlock()
	regions.remove(r)
	ctx, cancel := context.WithTimeout(context.Background(), busyPatience)
	defer cancel()
	var revocations tasks.Group
	for _, x := range exposures {
		revocations.Go(func() { _ = x.revoke(ctx) })
	}
	revocations.Wait()
	for _, d := range devices {
		d.unpin(r)
	}
	r.release()
}

// hold keeps the memory mapped until release. The caller knows that it is now.
func (r *Region) hold() { r.users.Add(1) }

func (r *Region) release() {
	if r.users.Add(-1) == 0 {
		r.memory.Free()
	}
}

func addressOf(b []byte) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(b))) }

// regions finds the region that a buffer lies in.
var regions regionIndex

type regionIndex struct {
	mu     sync.RWMutex
	sorted []*Region // by address
}

func (x *regionIndex) search(address uintptr) (int, bool) {
	return slices.BinarySearchFunc(x.sorted, address, func(r *Region, a uintptr) int { return cmp.Compare(addressOf(r.Bytes()), a) })
}

func (x *regionIndex) add(r *Region) {
	x.mu.Lock()
	defer x.mu.Unlock()
	i, _ := x.search(addressOf(r.Bytes()))
	x.sorted = slices.Insert(x.sorted, i, r)
}

func (x *regionIndex) remove(r *Region) {
	x.mu.Lock()
	defer x.mu.Unlock()
	i, _ := x.search(addressOf(r.Bytes()))
	x.sorted = slices.Delete(x.sorted, i, i+1)
}

// find returns the region that holds all of b and where, or nil.
func (x *regionIndex) find(b []byte) (r *Region, offset int) {
	x.mu.RLock()
	defer x.mu.RUnlock()
	i, exact := x.search(addressOf(b))
	if !exact {
		i--
	}
	if i < 0 {
		return nil, 0
	}
	r = x.sorted[i]
	if start := addressOf(b) - addressOf(r.Bytes()); start+uintptr(len(b)) <= uintptr(r.size) {
		return r, int(start)
	}
	return nil, 0
}
