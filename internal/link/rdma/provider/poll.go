package provider

import (
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

func (qp *queuePair) Poll() {
	if qp.slot != nil {
		qp.slot.Poll()
	}
}

func (qp *queuePair) Polling(on bool) {
	if qp.slot != nil {
		qp.slot.Polling(on)
	}
}

func (qp *queuePair) Waiting(on bool) {
	if qp.slot != nil {
		qp.slot.Waiting(on)
	}
}

// complete makes one call to h for each run of successful completions.
func (qp *queuePair) complete(h rc.Handler, polled []verbs.Completion) {
	batch := qp.batch[:0]
	for i := range polled {
		c := &polled[i]
		if c.Status() == verbs.StatusSuccess {
			batch = append(batch, translate(c))
			continue
		}
		if len(batch) > 0 {
			h.Complete(batch)
			batch = batch[:0]
		}
		qp.requestFailed(c.Status())
	}
	if len(batch) > 0 {
		h.Complete(batch)
	}
}

// requestFailed ignores flushes during set-up. On a rejection librdmacm stops
// the queue pair before it returns the event, which has the real reason.
func (qp *queuePair) requestFailed(status verbs.Status) {
	if qp.hasFailed() || status == verbs.StatusFlushed && !qp.established.Load() {
		return
	}
	qp.fail(reason.New(reason.PathFailed, "a request on "+qp.deviceName+" failed: "+status.String()))
}

func translate(c *verbs.Completion) rc.Completion {
	switch c.Kind() {
	case verbs.CompletedReceive:
		return rc.Completion{Event: rc.Message, Length: c.Length()}
	case verbs.CompletedRemoteWrite:
		immediate, _ := c.Immediate()
		return rc.Completion{Event: rc.Immediate, Immediate: immediate}
	default:
		return rc.Completion{Event: rc.Sent, ID: rc.SendID(c.ID() & sendMask)}
	}
}
