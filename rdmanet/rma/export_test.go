package rma

import (
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Pause keeps an endpoint from acting on anything, as if its process were stopped.
func Pause(t *testing.T, e *Endpoint) (resume func()) {
	e.mu.Lock()
	resume = sync.OnceFunc(e.mu.Unlock)
	t.Cleanup(resume)
	return resume
}

// StopInAccess begins an access through e's mapping, as a process that is then stopped.
// The function that it returns goes on with the mapped bytes, and reports whether the
// access counts.
func StopInAccess(t *testing.T, e *Endpoint, at Addr, n int) (goOn func(access func([]byte)) bool) {
	e.mapping.RLock()
	release := sync.OnceFunc(e.mapping.RUnlock)
	t.Cleanup(release)
	w, err := e.find(&at, Read, n)
	require.NoError(t, err)
	require.NotNil(t, w.memory)
	line := w.table.enter(w.slot, at.Offset, n)
	require.NotNil(t, line)
	return func(access func([]byte)) bool {
		defer release()
		access(w.memory[at.Offset:][:n])
		return line.leave()
	}
}

// CutAccesses does to the accesses that e is making what a fence does to those on its pages.
func CutAccesses(e *Endpoint) {
	e.mapping.RLock()
	defer e.mapping.RUnlock()
	for _, w := range e.windows {
		for i := range w.table.marks {
			if m := mark(w.table.marks[i].Load()); m != 0 {
				w.table.marks[i].CompareAndSwap(uint64(m), uint64(m|cut))
			}
		}
	}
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

// EndlessPatience has Close and Revoke wait for its peer for ever, until the test ends.
func EndlessPatience(t *testing.T) {
	silent, busy := silentPatience, busyPatience
	silentPatience, busyPatience = 1000*time.Hour, 1000*time.Hour
	t.Cleanup(func() { silentPatience, busyPatience = silent, busy })
}

// Fenced reports whether a peer had to be fenced off a region.
func Fenced(r *Region) bool { return r.generation() != 0 }
