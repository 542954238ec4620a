// Package atomics has the Or of sync/atomic for callers that use its result. Go 1.24.0
// miscompiles such a call on amd64: it overwrites a register that is in use. These
// functions are the loop that later compilers emit.
package atomics

import "sync/atomic"

// OrUint32 sets the bits of mask, and returns the old value.
func OrUint32(word *atomic.Uint32, mask uint32) uint32 {
	for {
		if old := word.Load(); word.CompareAndSwap(old, old|mask) {
			return old
		}
	}
}

// OrUint64 is [OrUint32] for 64 bits.
func OrUint64(word *atomic.Uint64, mask uint64) uint64 {
	for {
		if old := word.Load(); word.CompareAndSwap(old, old|mask) {
			return old
		}
	}
}
