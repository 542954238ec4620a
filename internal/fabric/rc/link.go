package rc

import (
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/pinned"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

const (
	// maxBatch is the most requests posted with one call.
	maxBatch = 8
	// chunk is what a writer copies before the device starts on it.
	chunk = 128 << 10
)

var errStopped = errors.New("the queue pair was stopped")

// link posts what a ringbuf.Flow asks for and feeds it the completions. It is
// driven from two directions: by the connection's calls, and by whoever polls
// the completion queue.
type link struct {
	qp     QueuePair
	budget *pinned.Budget

	// Fixed during set-up.
	limits   Limits
	mappings [][]byte
	pinned   settings.Size
	out, in  []byte
	outKey   LocalKey

	// marks are the flow's, copied here so that looking takes no lock.
	marks   [2]atomic.Uint64
	parked  [2]atomic.Bool
	wake    [2]chan struct{}
	changed chan struct{} // for set-up and Flush: a completion or failure came
	stop    sync.Once

	mu       sync.Mutex
	setup    setupState
	flow     *ringbuf.Flow
	peerRing RemoteAddr
	peerKey  RemoteKey
	batch    []Send
	waiting  bool // qp knows that the flow is backlogged
	dog      watchdog
	oneSided *OneSided // may be nil
	err      error     // once set, nothing more is posted
	failed   func(error, time.Duration)
}

func newLink(qp QueuePair, budget *pinned.Budget, stall time.Duration) *link {
	return &link{
		qp: qp, budget: budget, dog: watchdog{limit: stall},
		wake:    [2]chan struct{}{make(chan struct{}, 1), make(chan struct{}, 1)},
		changed: make(chan struct{}, 1),
	}
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func (l *link) Traits() fabric.Traits {
	return fabric.Traits{Transport: transport.RDMA, Device: l.qp.Device(), Chunk: chunk, PollCost: 16}
}

func (l *link) Rings() (out, in []byte) { return l.out, l.in }

func (l *link) Watch(failed func(error, time.Duration)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failed = failed
	if l.err != nil {
		failed(l.err, 0)
	}
}

func (l *link) Publish(m ringbuf.Mark) {
	l.mu.Lock()
	l.flow.Publish(m)
	l.pump()
	l.mu.Unlock()
}

func (l *link) Release(pos ringbuf.Pos) {
	l.mu.Lock()
	l.flow.Release(pos)
	l.pump()
	l.mu.Unlock()
}

// pump posts all that the flow has to send. The caller holds mu.
func (l *link) pump() {
	if !l.setup.done || l.err != nil {
		return
	}
	if err := l.post(); err != nil {
		l.failLocked(err, 0)
		return
	}
	l.setWaiting(l.flow.Backlogged())
	if l.flow.InFlight() > 0 || l.oneSided != nil && l.oneSided.inFlight > 0 {
		l.startWatchdog()
	}
}

func (l *link) post() error {
	if n := l.flow.Repost(); n > 0 {
		if err := l.qp.PostReceives(n, nil, 0); err != nil {
			return err
		}
	}
	for more := true; more; {
		l.batch = l.batch[:0]
		for more && len(l.batch) < cap(l.batch) {
			var r ringbuf.Request
			if r, more = l.flow.Next(); more {
				l.batch = append(l.batch, l.request(r))
			}
		}
		if len(l.batch) > 0 {
			if err := l.qp.PostSends(l.batch); err != nil {
				return err
			}
		}
	}
	return nil
}

func (l *link) request(r ringbuf.Request) Send {
	send := Send{
		Op: OpWrite, ID: SendID(r.Seq), Signal: r.Signal,
		Inline: r.Span.Length > 0 && r.Span.Length <= l.limits.Inline,
		Data:   r.Span.In(l.out), Key: l.outKey,
		Remote: l.peerRing + RemoteAddr(r.Span.Offset), RemoteKey: l.peerKey,
	}
	if r.Notify {
		send.Op, send.Immediate = OpWriteImmediate, uint32(r.Immediate)
	}
	return send
}

func (l *link) setWaiting(on bool) {
	if on != l.waiting {
		l.waiting = on
		l.qp.Waiting(on)
	}
}

// Complete implements Handler.
func (l *link) Complete(batch []Completion) {
	if o, n := l.completeAll(batch); n > 0 {
		o.handler.Completed(n)
	}
}

// completeAll returns how many of the completions are of one-sided requests.
func (l *link) completeAll(batch []Completion) (o *OneSided, n int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if p := l.dog.path; p != nil {
		p.pulse.Add(1)
	}
	for _, c := range batch {
		if errors.Is(l.err, ringbuf.ErrProtocol) {
			break // positions after a bad one mean nothing
		}
		if c.Event == Sent && c.ID == oneSidedID {
			n++
			l.oneSided.inFlight--
			l.dog.progress++
		} else if err := l.complete(c); err != nil {
			l.failLocked(err, 0)
			l.err = err
		}
	}
	if l.flow != nil {
		l.setMark(fabric.Reading, l.flow.Arrived())
		l.setMark(fabric.Writing, ringbuf.At(l.flow.Credited()))
		l.pump()
	}
	signal(l.changed)
	return l.oneSided, n
}

func (l *link) complete(c Completion) error {
	switch {
	case c.Event == Sent && l.setup.sending > 0:
		l.setup.sending--
	case c.Event == Sent:
		l.flow.Completed(ringbuf.Seq(c.ID))
		l.dog.progress++
	case c.Event == Message && !l.setup.probed && l.setup.messages < fabric.MaxMessages && c.Length == slotSize:
		l.setup.messages++
	case c.Event == Immediate && !l.setup.probed && l.setup.messages > 0:
		l.setup.probed = true
	case c.Event == Immediate && l.setup.probed && l.flow != nil:
		return l.flow.Received(ringbuf.Immediate(c.Immediate))
	default:
		return fmt.Errorf("%w: it sent a message out of turn or of the wrong size", ringbuf.ErrProtocol)
	}
	return nil
}

// setMark stores before it looks for a sleeper, and Park does the reverse, so
// one of the two always sees the other.
func (l *link) setMark(side fabric.Side, m ringbuf.Mark) {
	if m != l.Mark(side) {
		l.marks[side].Store(uint64(m))
		if l.parked[side].Load() {
			signal(l.wake[side])
		}
	}
}

// Fail implements Handler.
func (l *link) Fail(err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.failLocked(err, l.dog.stalled())
}

func (l *link) failLocked(err error, stalled time.Duration) {
	if l.err != nil {
		return
	}
	l.err = err
	l.setWaiting(false)
	l.dog.stop()
	signal(l.changed)
	if l.failed != nil {
		l.failed(err, stalled)
	}
}

func (l *link) Mark(side fabric.Side) ringbuf.Mark { return ringbuf.Mark(l.marks[side].Load()) }

func (l *link) Poll(side fabric.Side) ringbuf.Mark {
	l.qp.Poll()
	return l.Mark(side)
}

func (l *link) Polling(on bool) { l.qp.Polling(on) }

func (l *link) Park(side fabric.Side, until ringbuf.Mark) {
	l.parked[side].Store(true)
	if l.Mark(side) < until {
		l.qp.Waiting(true)
		<-l.wake[side]
		l.qp.Waiting(false)
	}
	l.parked[side].Store(false)
}

func (l *link) Wake(side fabric.Side) { signal(l.wake[side]) }

// Trim does nothing: registered memory has to stay.
func (l *link) Trim() {}

func (l *link) Flush(patience time.Duration) fabric.Delivery {
	l.qp.Waiting(true)
	defer l.qp.Waiting(false)
	timer := time.NewTimer(patience)
	defer timer.Stop()
	for seen, expired := uint64(0), false; ; {
		l.mu.Lock()
		data, end := l.flow.Delivered()
		if !data {
			l.flow.Confirm() // without an end marker, nothing may have asked for a completion
			l.pump()
		}
		progress, err := l.dog.progress, l.err
		l.mu.Unlock()
		switch {
		case end:
			return fabric.AllDelivered
		case data:
			return fabric.DataDelivered
		case err != nil, expired && progress == seen:
			return fabric.Unconfirmed
		case progress != seen:
			seen, expired = progress, false
			timer.Reset(patience)
		}
		select {
		case <-l.changed:
		case <-timer.C:
			expired = true
			l.qp.Poll()
		}
	}
}

func (l *link) Stop() {
	l.stop.Do(func() {
		l.mu.Lock()
		l.failed = nil
		l.failLocked(errStopped, 0)
		o := l.oneSided
		l.mu.Unlock()
		l.qp.Destroy()
		l.budget.Return(l.pinned)
		if o != nil {
			o.stopped()
		}
	})
}

func (l *link) Free() {
	for _, mem := range l.mappings {
		fabric.UnmapPages(mem)
	}
	l.mappings = nil
}
