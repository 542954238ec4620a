package process

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// maxQueuedRecords holds a burst of dials, and bounds what a stuck handler costs.
const maxQueuedRecords = 4096

// logQueue takes records to the program's default handler, on a goroutine that
// exists only while there are some. So the handler may block, or use rdmanet.
type logQueue struct {
	mu      sync.Mutex
	records []queuedRecord
	drained chan struct{} // nil while there is no goroutine
}

type queuedRecord struct {
	slog.Record
	droppedAfter int
}

// add never waits. It drops the record if the queue is full.
func (q *logQueue) add(r slog.Record) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.records) == maxQueuedRecords {
		q.records[len(q.records)-1].droppedAfter++
		return
	}
	q.records = append(q.records, queuedRecord{Record: r})
	if q.drained == nil {
		q.drained = make(chan struct{})
		go q.drain()
	}
}

func (q *logQueue) drain() {
	for r, ok := q.next(); ok; r, ok = q.next() {
		handle(r.Record)
		if r.droppedAfter > 0 {
			notice := slog.NewRecord(time.Now(), slog.LevelWarn, "rdmanet: log records dropped", 0)
			notice.AddAttrs(slog.Int("count", r.droppedAfter))
			handle(notice)
		}
	}
}

// handle does not ask whether the handler wants the level: the operator has said so.
func handle(r slog.Record) { _ = slog.Default().Handler().Handle(context.Background(), r) }

// next returns the oldest record. If there is none, the goroutine must end.
func (q *logQueue) next() (r queuedRecord, ok bool) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if len(q.records) == 0 {
		close(q.drained)
		q.records, q.drained = nil, nil
		return r, false
	}
	r = q.records[0]
	q.records[0], q.records = queuedRecord{}, q.records[1:]
	return r, true
}

// flush waits until the handler has had every record, or for patience.
func (q *logQueue) flush(patience time.Duration) {
	q.mu.Lock()
	drained := q.drained
	q.mu.Unlock()
	if drained != nil {
		select {
		case <-drained:
		case <-time.After(patience):
		}
	}
}
