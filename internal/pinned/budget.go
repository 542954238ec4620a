// Package pinned keeps the account of memory that RDMA devices lock in place.
package pinned

import (
	"fmt"
	"sync"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
)

// Budget is an amount of pinned memory that rings and queues draw on.
type Budget struct {
	mu    sync.Mutex
	limit settings.Size
	used  settings.Size
}

// NewBudget returns a budget of limit bytes.
func NewBudget(limit settings.Size) *Budget { return &Budget{limit: limit} }

// SetLimit changes the limit. Memory that is already taken stays taken.
func (b *Budget) SetLimit(limit settings.Size) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.limit = limit
}

// Take draws n bytes, or returns a reason with the code Memlock.
func (b *Budget) Take(n settings.Size) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if n > b.limit-b.used {
		return reason.New(reason.Memlock, fmt.Sprintf(
			"%v more pinned memory is needed, and %v of the budget of %v is in use", n, b.used, b.limit))
	}
	b.used += n
	return nil
}

// Return gives back n bytes that Take drew.
func (b *Budget) Return(n settings.Size) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= n
}

// Usage returns the bytes in use and the limit.
func (b *Budget) Usage() (used, limit settings.Size) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.used, b.limit
}
