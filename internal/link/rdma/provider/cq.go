package provider

import (
	"math/bits"
	"os"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sharedcq"
	"github.com/go-rdma/rdma/verbs"
)

type (
	cqSlot   = sharedcq.Slot[verbs.Completion, *verbs.CompletionQueue]
	nativeCQ = sharedcq.Native[verbs.Completion, *verbs.CompletionQueue]
	cqOpener = sharedcq.Opener[verbs.Completion, *verbs.CompletionQueue]
)

// The sizes of shared CQs. Cards keep one entry spare, round up to a power of
// two, and lock that much and a doorbell page.
const (
	entrySize = 64 // bytes

	// A device's first CQ serves 7 connections. Each further one is twice as
	// large, up to 127 connections.
	firstCQBits   = 10
	largestCQBits = 14
	// cqShare is the part of the budget that a CQ takes at most, unless its
	// first queue pair needs more.
	cqShare = 64
)

// A request's ID holds the generation of its CQ slot, and below that the send.
const (
	sendBits = 20
	sendMask = 1<<sendBits - 1
)

func (qp *queuePair) requestID(send rc.SendID) verbs.RequestID {
	return verbs.RequestID(qp.slot.Generation())<<sendBits | verbs.RequestID(send&sendMask)
}

func generationOf(c *verbs.Completion) sharedcq.Key { return sharedcq.Key(c.ID() >> sendBits) }

// openerFor opens CQs of at least need entries. It settles for a smaller one
// than it would like.
func openerFor(budget *budget.Budget, device *verbs.Context, need int) cqOpener {
	return func(others, opened int) (cq nativeCQ, err error) {
		channel, err := device.NewCompletionChannel()
		if err != nil {
			return cq, explain("making a completion channel", err, reason.SetupFailed)
		}
		_, limit := budget.Usage()
		least := bits.Len(uint(need))
		share := bits.Len64(uint64(limit/cqShare/entrySize)) - 1
		config := verbs.CompletionQueueConfig{Channel: channel, Vector: opened % device.CompletionVectors()}
		for size := max(least, min(firstCQBits+others, largestCQBits, share)); size >= least; size-- {
			config.Entries = 1<<size - 1
			if cq, err = allocateCQ(budget, device, config); err == nil {
				return cq, nil
			}
		}
		_ = channel.Close()
		return cq, err
	}
}

func allocateCQ(budget *budget.Budget, device *verbs.Context, config verbs.CompletionQueueConfig) (nativeCQ, error) {
	size := settings.Size(max((config.Entries+1)*entrySize, os.Getpagesize()) + os.Getpagesize())
	if err := budget.Take(size); err != nil {
		return nativeCQ{}, err
	}
	queue, err := device.NewCompletionQueue(config)
	if err != nil {
		budget.Return(size)
		return nativeCQ{}, explainPinning("making a completion queue", err)
	}
	return nativeCQ{
		Queue: queue, Channel: config.Channel, Room: queue.Entries(), Key: generationOf,
		Closed: func() { budget.Return(size) },
	}, nil
}
