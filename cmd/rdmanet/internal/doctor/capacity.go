package doctor

import (
	"math/bits"

	"github.com/go-rdma/rdma/internal/settings"
)

// How packages rc and rdma draw on the budget. A test on Soft-RoCE holds the
// result to the number of connections that a process really gets.
const (
	pairMemory                = 24 * settings.KiB
	smallestRing, largestRing = 32 * settings.KiB, settings.MiB
	ringShare                 = 40 // both rings take at most this part of what is left

	// Completion queues have a power of two of entries, of which one is spare.
	entrySize, entriesPerPair                        = 64, 128
	leastQueueBits, firstQueueBits, largestQueueBits = 8, 10, 14
	queueShare                                       = 64 // a queue takes at most this part of the budget
)

// capacity returns how many connections on one device fit into a budget, if they
// are opened one by one. A ring of zero leaves the size to the transport.
func capacity(budget, ring, page settings.Size) int {
	left := budget
	take := func(n settings.Size) bool {
		if n > left {
			return false
		}
		left -= n
		return true
	}
	// openQueue returns the number of connections that a further queue serves.
	openQueue := func(others int) int {
		share := bits.Len64(uint64(budget/queueShare/entrySize)) - 1
		for size := max(leastQueueBits, min(firstQueueBits+others, largestQueueBits, share)); size >= leastQueueBits; size-- {
			if take(max(entrySize<<size, page) + page) {
				return (1<<size - 1) / entriesPerPair
			}
		}
		return 0
	}
	for n, queues, room := 0, 0, 0; ; n, room = n+1, room-1 {
		if !take(pairMemory) {
			return n
		}
		if room == 0 {
			room, queues = openQueue(queues), queues+1
		}
		if room == 0 || !take(page) { // for set-up messages
			return n
		}
		size := ring
		if size == 0 {
			for size = largestRing; size > smallestRing && 2*size > left/ringShare; {
				size /= 2
			}
		}
		if !take(2 * max(size, page)) {
			return n
		}
	}
}
