package rma

import (
	"sync"
	"testing"
)

// Pause keeps an endpoint from acting on anything, as if its process were stopped.
func Pause(t *testing.T, e *Endpoint) (resume func()) {
	e.mu.Lock()
	resume = sync.OnceFunc(e.mu.Unlock)
	t.Cleanup(resume)
	return resume
}

// AllowMappings sets what the process may map until the test ends, by when all must
// have been given back.
func AllowMappings(t *testing.T, count, bytes int) {
	swap := func(count, bytes int) (oldCount, oldBytes int) {
		mappings.mu.Lock()
		defer mappings.mu.Unlock()
		oldCount, oldBytes = mappings.count, mappings.bytes
		mappings.count, mappings.bytes = count, bytes
		return oldCount, oldBytes
	}
	oldCount, oldBytes := swap(count, bytes)
	t.Cleanup(func() {
		if leftCount, leftBytes := swap(oldCount, oldBytes); leftCount != count || leftBytes != bytes {
			t.Errorf("%d mappings and %d bytes were not given back", count-leftCount, bytes-leftBytes)
		}
	})
}

// LackAtomics makes an endpoint's card one without atomics.
func LackAtomics(e *Endpoint) { e.device.atomics = false }

// EndlessPatience has Close wait for its peer for ever, until the test ends.
func EndlessPatience(t *testing.T) {
	old := closePatience
	closePatience = 1<<63 - 1
	t.Cleanup(func() { closePatience = old })
}
