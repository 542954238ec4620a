package sharedcq

import (
	"errors"
	"os"
	"runtime"
	"sync/atomic"
	"time"
)

// standBack is how long the CQ poller leaves a CQ to callers that have been polling.
const standBack = time.Millisecond

var longAgo = time.Unix(1, 0)

// demand decides whether a CQ needs interrupts.
//
// The CQ poller sleeps on the CQ's channel. Normally the CQ is armed and the
// sleep has no deadline. While callers poll, or have just done so, the poller
// stands back: it leaves the CQ unarmed and looks at intervals. If somebody waits
// and no caller polls, the CQ must be armed: whoever brings that state about sees
// to it. Each party writes its own field before it reads the others', so of two
// that race, one notices.
type demand struct {
	polling, waiting atomic.Int32 // callers
	polled           atomic.Bool  // by a caller, since the poller last looked
	armed            atomic.Bool  // a notification will come, or is being read
}

func (d *demand) unattended() bool {
	return d.waiting.Load() > 0 && d.polling.Load() == 0 && !d.armed.Load()
}

// Polling brackets a stretch of repeated calls to Poll, on a CQ with a channel.
// It may call owners.
func (s *Slot[C, Q]) Polling(on bool) {
	q := s.cq
	if on {
		q.demand.polling.Add(1)
		if !q.demand.polled.Load() {
			q.demand.polled.Store(true)
		}
		return
	}
	q.demand.polling.Add(-1)
	if !q.demand.unattended() {
		return
	}
	// Arming here is cheaper than waking the poller to do it.
	if armed := q.arm(); armed && q.poll() == Batch {
		q.wakePoller()
	}
}

// Waiting brackets a stretch in which somebody needs completions handled without
// delay and does not call Poll, on a CQ with a channel. It calls no owner.
func (s *Slot[C, Q]) Waiting(on bool) {
	q := s.cq
	if !on {
		q.demand.waiting.Add(-1)
		return
	}
	q.demand.waiting.Add(1)
	if q.demand.unattended() {
		q.wakePoller()
	}
}

func (q *sharedCQ[C, Q]) wakePoller() { _ = q.native.Channel.SetDeadline(longAgo) }

// arm reports whether it armed the CQ, in which case the caller must poll.
func (q *sharedCQ[C, Q]) arm() bool {
	if q.demand.armed.Swap(true) {
		return false
	}
	q.counters.nativeCalls.Add(1)
	if err := q.native.Queue.Arm(); err != nil {
		q.fail("asking for a notification", err)
	}
	return true
}

// sleepAndPoll is the poller of a CQ with a channel. It arms, polls and sleeps
// until the CQ stops.
func (q *sharedCQ[C, Q]) sleepAndPoll() {
	for d := &q.demand; !q.stopped.Load(); q.counters.wakeUps.Add(1) {
		callersPoll := d.polled.Swap(false) || d.polling.Load() > 0
		var deadline time.Time
		if callersPoll {
			deadline = time.Now().Add(standBack)
		}
		// This may undo a wakePoller, whose cause the next lines then see.
		_ = q.native.Channel.SetDeadline(deadline)
		if !callersPoll || d.unattended() {
			q.arm()
		}
		for q.drain() {
			runtime.Gosched()
		}
		switch _, err := q.native.Channel.Next(); {
		case err == nil:
			q.counters.nativeCalls.Add(1)
			d.armed.Store(false)
		case !errors.Is(err, os.ErrDeadlineExceeded):
			q.fail("waiting for a notification", err)
		}
	}
}

// spin is the poller of a CQ without a channel.
func (q *sharedCQ[C, Q]) spin() {
	for empty := uint(0); !q.stopped.Load(); {
		if q.poll() > 0 {
			empty = 0
			continue
		}
		empty++
		q.native.Idle(empty)
	}
}
