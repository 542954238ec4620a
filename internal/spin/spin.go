// Package spin decides how a blocked call waits: by polling, by polling while it
// yields the processor, or by sleeping.
//
// A plain spin holds the processor that the goroutine just woken, or the peer,
// needs to produce the answer. So each waiter keeps an account of what polling
// has saved and wasted, and polls only while that pays.
package spin

import (
	"runtime"
	"sync/atomic"
	"time"
)

const (
	// saving is about what a sleep and a wake-up cost, and so what a wait that
	// ends while polling earns.
	saving = 10 * time.Microsecond
	// maxCredit lets a busy waiter ride out a few pauses of its peer.
	maxCredit = 2 * time.Millisecond
	// penalty is how many times longer a waiter keeps from polling than it has
	// overdrawn its account. It bounds the share of time that is wasted.
	penalty = 32
	// maxYielding is the most goroutines that poll and yield at once. Each is a
	// turn that a goroutine with real work has to wait.
	maxYielding = 128

	// In tightTime a peer that is polling too can answer, even one that yields or
	// is on another die. It is measured, since processors differ tenfold in how
	// fast they poll. The clock is read after every tightPolls.
	tightTime  = saving
	tightPolls = 1500
	// maxTightPause is the most waits that go without tight polling once it has failed.
	maxTightPause = 256
	// maxTightRun is the most waits in a row that end without a turn for other goroutines.
	// That wakes a thread, which takes as long as ten round trips.
	maxTightRun = 1024
	// auditEvery is how seldom a wait that yields is timed as a whole.
	auditEvery = 4
	// minTurns keeps a wait going whose time has gone to other goroutines' work.
	// In a crowd the time goes to the others' turns, so there a wait lasts until its
	// own have cost about as much as a sleep.
	minTurns, crowdTurns = 4, 32
	// neighbourTime is how much longer a wait may take for each other one that polls.
	neighbourTime = 3 * saving
	// A wait of stuckTurns may be for a goroutine whose thread has lost its core. The
	// core is then offered every offerEvery, which is far less than a time slice.
	stuckTurns, offerEvery = 8, 200 * time.Microsecond
	// peersWork is the longest that a peer is taken to use a core that is offered
	// to it, beyond its share for each waiter. A scheduler's time slice is longer.
	peersWork = 500 * time.Microsecond
)

// Poller is what a Waiter waits for.
type Poller interface {
	// Polling brackets the calls to Ready.
	Polling(on bool)
	// Ready polls for as long as n looks at memory take, at least once, and
	// reports whether the wait is over.
	Ready(n int) bool
	// Park sleeps until the wait may be over.
	Park()
}

// Waiter holds what the calls on one side of a connection have learnt. One call
// at a time uses it.
type Waiter struct {
	limit time.Duration

	credit     time.Duration // polling goes on while there is some
	bannedTill time.Duration
	shortWaits int // in a row, among those that slept

	tightRun, tightPause, tightSkip int
	waits                           uint
	work                            int // since the last sleep or courtesy
}

// NewWaiter returns a waiter that polls for limit at most. Under a CPU quota,
// where time spent polling is taken from real work, it polls no longer than a
// sleep would cost.
func NewWaiter(limit time.Duration) Waiter {
	if limit > saving && underQuota() {
		limit = saving
	}
	return Waiter{limit: limit, credit: limit}
}

var (
	epoch     = time.Now()
	yielding  atomic.Int32
	fruitless atomic.Int32 // turns of all goroutines since one found something
	offers    gate         // of the core, by waits that seem stuck
)

func now() time.Duration { return time.Since(epoch) }

// Wait returns when p is ready, or when its Park does.
func (w *Waiter) Wait(p Poller) {
	if w.limit == 0 {
		w.work = 0
		p.Park()
		return
	}
	if w.credit > 0 {
		p.Polling(true)
		ready := w.pollTightly(p) || w.pollYielding(p)
		p.Polling(false)
		if ready {
			return
		}
	}
	w.sleep(p)
}

func (w *Waiter) earn() { w.credit = min(w.credit+saving, maxCredit+w.limit) }

func (w *Waiter) spend(wasted, at time.Duration) {
	if w.credit -= wasted; w.credit <= 0 {
		w.bannedTill, w.credit, w.shortWaits = at-penalty*w.credit, 0, 0
	}
}

// sleep parks, and takes up polling again once waits are short.
func (w *Waiter) sleep(p Poller) {
	if w.work = 0; w.credit > 0 {
		p.Park()
		return
	}
	start := now()
	p.Park()
	// A wait that slept includes the wake-up of both sides.
	end := now()
	if w.shortWaits++; end-start > 2*w.limit {
		w.shortWaits = 0
	}
	if end > w.bannedTill {
		if w.credit = readmit(end, end-start, w.limit); w.credit == 0 && w.shortWaits >= 2 {
			w.credit = w.limit / 2
		}
	}
}

func (w *Waiter) pollTightly(p Poller) bool {
	if yielding.Load() > 0 {
		return false // it would keep them waiting
	}
	if w.tightSkip > 0 {
		w.tightSkip--
		return false
	}
	if !p.Ready(tightPolls) && !w.keepPolling(p) {
		w.tightSkip = w.tightPause
		w.tightPause = min(2*w.tightPause+1, maxTightPause)
		return false
	}
	w.tightPause /= 2
	w.earn()
	if w.tightRun++; w.tightRun == maxTightRun {
		w.tightRun = 0
		notePaying(now())
		return w.pollYielding(p)
	}
	return true
}

func (w *Waiter) keepPolling(p Poller) bool {
	for end := now() + min(tightTime, w.limit); !p.Ready(tightPolls); {
		if now() > end {
			return false
		}
	}
	return true
}

func (w *Waiter) pollYielding(p Poller) bool {
	w.work = 0
	crowd := yielding.Add(1)
	defer yielding.Add(-1)
	if crowd > maxYielding {
		return false
	}
	if w.waits++; w.waits%auditEvery != 0 {
		return w.takeTurns(p)
	}
	yieldToNetpoll(int(crowd))
	began := now()
	ready := w.takeTurns(p)
	// A long wait that took few turns means that the processors have other work.
	// Then polling saves little, and takes time from that work.
	if at := now(); ready && at-began > w.limit+time.Duration(crowd-1)*neighbourTime {
		w.spend(2*w.limit, at)
	} else if ready && w.credit > maxCredit/2 {
		notePaying(at)
	}
	return ready
}

func (w *Waiter) takeTurns(p Poller) bool {
	// The first turn is free: it is often enough, and then it costs less than
	// reading the clock.
	var start time.Duration
	for turn := 1; ; turn++ {
		runtime.Gosched()
		if p.Ready(1) {
			if fruitless.Load() != 0 {
				fruitless.Store(0)
			}
			w.earn()
			return true
		}
		at, crowd := now(), yielding.Load()
		if turn == 1 {
			start = at
		} else if turn >= w.leastTurns(crowd) && at-start > w.limit {
			w.spend(w.limit, at)
			return false
		}
		stuck := fruitless.Add(1) >= 2*crowd || turn%stuckTurns == 0 && offers.pass(at, offerEvery)
		if stuck && !w.offerCore(at, crowd) {
			return false
		}
	}
}

// leastTurns is how long a wait goes on whatever the clock says.
func (w *Waiter) leastTurns(crowd int32) int {
	if w.limit <= saving { // as under a quota
		return minTurns
	}
	return min(minTurns*int(crowd), crowdTurns)
}

// offerCore is for when the peer may be waiting for this core. It reports whether
// polling should go on. If a stranger keeps the core, a sleeper would have been let
// in ahead of it.
func (w *Waiter) offerCore(at time.Duration, crowd int32) bool {
	fruitless.Store(0)
	yieldThread()
	back := now()
	if back-at < peersWork+time.Duration(crowd)*2*saving {
		return true
	}
	w.spend(back-at, back)
	return false
}
