// Package budget keeps the accounts of a process's rings: of the memory that they take, and
// of the part that RDMA devices lock in place.
package budget

import (
	"errors"
	"fmt"
	"math"
	"sync"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
)

// Budget is an amount of memory to draw on. A nil one has no limit.
type Budget struct {
	code reason.Code
	what string

	mu    sync.Mutex
	limit settings.Size
	used  settings.Size
}

// Pinned returns a budget of pinned memory, for rings, queues and regions.
func Pinned(limit settings.Size) *Budget {
	return &Budget{code: reason.Memlock, what: "pinned memory", limit: limit}
}

// Rings returns a budget for the rings of both transports.
func Rings(limit settings.Size) *Budget {
	return &Budget{code: reason.Memory, what: "memory for rings", limit: limit}
}

// SetLimit changes the limit. Memory that is already taken stays taken.
func (b *Budget) SetLimit(limit settings.Size) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.limit = limit
}

// ErrShort is in the chain of a refusal by this process's own budget.
var ErrShort = errors.New("is in use")

// Take draws n bytes, or returns a reason.
func (b *Budget) Take(n settings.Size) error {
	if b == nil {
		return nil
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if n > b.limit-b.used {
		return &reason.Error{Code: b.code, Cause: fmt.Errorf(
			"%v more %s is needed, and %v of the budget of %v %w", n, b.what, b.used, b.limit, ErrShort)}
	}
	b.used += n
	return nil
}

// Return gives back n bytes that Take drew.
func (b *Budget) Return(n settings.Size) {
	if b == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= n
}

// Usage returns the bytes in use and the limit.
func (b *Budget) Usage() (used, limit settings.Size) {
	if b == nil {
		return 0, math.MaxInt64
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used, b.limit
}

// Left returns how much can be taken.
func (b *Budget) Left() settings.Size {
	used, limit := b.Usage()
	return limit - used
}
