package provider

import (
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/verbs"
)

type (
	seatIndex  uint16
	generation uint32
)

// seat is a queue pair's place at a completion queue. The generation tells it
// from earlier occupants, whose completions may still turn up.
type seat struct {
	index      seatIndex
	generation generation
}

// A request's ID holds the generation, the index and the send, from the top down.
const (
	sendBits       = 20
	indexBits      = 16
	generationBits = 64 - indexBits - sendBits

	sendMask       = 1<<sendBits - 1
	generationMask = 1<<generationBits - 1
)

func (s seat) requestID(send rc.SendID) verbs.RequestID {
	return verbs.RequestID(s.generation)<<(indexBits+sendBits) | verbs.RequestID(s.index)<<sendBits | verbs.RequestID(send&sendMask)
}

func splitRequestID(id verbs.RequestID) (seat, rc.SendID) {
	return seat{index: seatIndex(id >> sendBits), generation: generation(id >> (indexBits + sendBits))}, rc.SendID(id & sendMask)
}

type occupant struct {
	generation generation
	pair       *queuePair // nil while the seat is vacant
	handler    rc.Handler
	entries    int // reserved
}

// seat directs completions to h until vacate.
func (q *queue) seat(qp *queuePair, h rc.Handler, entries int) seat {
	q.mu.Lock()
	defer q.mu.Unlock()
	index := seatIndex(len(q.seats))
	if n := len(q.vacant); n > 0 {
		index, q.vacant = q.vacant[n-1], q.vacant[:n-1]
	} else {
		q.seats = append(q.seats, occupant{})
	}
	o := &q.seats[index]
	o.pair, o.handler, o.entries = qp, h, entries
	return seat{index: index, generation: o.generation}
}

// vacate returns the entries that the seat had reserved.
func (q *queue) vacate(s seat) int {
	q.mu.Lock()
	defer q.mu.Unlock()
	entries := q.seats[s.index].entries
	q.seats[s.index] = occupant{generation: (s.generation + 1) & generationMask}
	q.vacant = append(q.vacant, s.index)
	return entries
}

// occupant returns nil for a seat that has been vacated. The caller holds q.mu.
func (q *queue) occupant(s seat) *occupant {
	if int(s.index) >= len(q.seats) {
		return nil
	}
	if o := &q.seats[s.index]; o.generation == s.generation && o.pair != nil {
		return o
	}
	return nil
}
