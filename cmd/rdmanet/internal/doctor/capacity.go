package doctor

import (
	"cmp"
	"math/bits"

	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/ringbuf"
)

// How completion queues draw on the budget. A test on Soft-RoCE holds the
// result to the number of connections that a process really gets.
const (
	// They have a power of two of entries, of which one is spare.
	entrySize, entriesPerPair                        = 64, 128
	leastQueueBits, firstQueueBits, largestQueueBits = 8, 10, 14
	queueShare                                       = 64 // a queue takes at most this part of the budget
)

// capacity returns how many connections to one peer fit into a budget, if they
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
	// openQueue returns the number of queue pairs that a further queue serves.
	openQueue := func(others int) int {
		share := bits.Len64(uint64(budget/queueShare/entrySize)) - 1
		for size := max(leastQueueBits, min(firstQueueBits+others, largestQueueBits, share)); size >= leastQueueBits; size-- {
			if take(max(entrySize<<size, page) + page) {
				return (1<<size - 1) / entriesPerPair
			}
		}
		return 0
	}
	queues, room := 0, 0
	addQueuePair := func(cost settings.Size) bool {
		if !take(cost) {
			return false
		}
		if room == 0 {
			room, queues = openQueue(queues), queues+1
		}
		room--
		return room >= 0
	}
	if !addQueuePair(rdma.SessionCost()) {
		return 0
	}
	n := 0
	for addQueuePair(rdma.LinkCost(cmp.Or(ringbuf.Size(ring), rdma.DefaultRing(left)))) {
		n++
	}
	return n
}
