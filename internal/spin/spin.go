// Package spin decides how a blocked call waits: by polling or by sleeping.
//
// A plain spin holds the processor that the answer needs, and a spin in each of many
// calls holds it many times over. So a wait has four stages:
//
//  1. It polls for a few microseconds of its own time, where that has lately been enough.
//  2. It hands its core to the peer once, where the two have lately been taking turns on it.
//  3. It becomes the poller, if the process has none and polling has been paying. The
//     poller lets all other goroutines and threads run, and wakes the sleepers that have
//     news. Their peers send no wake-up meanwhile.
//  4. It sleeps.
//
// The measurements beside the constants are of shared memory on two virtual EPYC cores.
package spin

import (
	"sync/atomic"
	"time"
)

const (
	// tightLooks take as long as three round trips between two cores. An echo was a quarter slower
	// with 100 or 400, and no faster with 6000.
	tightLooks = 1500
	// briefTurns cover a round of the peer's goroutines. 64 echoes reached 6 times TCP's rate
	// with 8 of them, 15 with 32 and 13 with 128.
	briefTurns = 32
	// auditEvery is how seldom such a turn reads the clock, which takes as long as the turn. The rate
	// of 64 echoes was the same with 1 and with 64.
	auditEvery = 8
	// A turn that lasts longer than slowTurn wake-ups has waited for work that another
	// processor should take. 64 echoes, and HTTP with 32 callers, were as fast with 1 and with 32.
	slowTurn = 4
)

// Poller is what a Waiter waits for.
type Poller interface {
	// Polling brackets a stretch of calls to Ready, during which no wake-up is needed.
	// A few calls are also made outside of one.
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
	poller       *poller
	limit        time.Duration
	work         int32   // since the last courtesy, or the last wait that let others run
	brief, timed backoff // of the first stage, and of its form in WaitOnDevice
	handing      backoff // of the second
	turns        uint8
}

// NewWaiter returns a waiter that spins for limit at most as the poller, and not at all if
// that is zero. The Ready of its Poller never blocks.
func NewWaiter(limit time.Duration) Waiter { return Waiter{poller: &process, limit: limit} }

// NewLoneWaiter returns one whose Ready may block. No sleeper can depend on it, so it polls
// for itself alone, on an account of its own.
func NewLoneWaiter(limit time.Duration) Waiter {
	return Waiter{poller: &poller{cores: process.cores}, limit: limit}
}

var epoch = time.Now()

func now() time.Duration { return time.Since(epoch) }

// Wait returns when p is ready, or when its Park does.
func (w *Waiter) Wait(p Poller) {
	if w.limit == 0 || !w.pollBriefly(p) && !w.handOver(p) {
		w.pollOrPark(p)
	}
}

// pollOrPark is the third stage and the fourth.
func (w *Waiter) pollOrPark(p Poller) {
	if w.work = 0; w.limit == 0 || !w.poller.poll(p, w.limit) {
		p.Park()
	}
}

// WaitOnDevice is Wait for a Poller whose looks are calls into a device's library. The first stage is
// bounded in looks, and on a software device those take the processor that the answer needs: on
// emulated Soft-RoCE an echo made 37 calls for each message, not 7. So unless polling has been
// paying, that stage is bounded by the time of a wake-up instead. A card confirms a write within it.
func (w *Waiter) WaitOnDevice(p Poller) {
	switch {
	case w.poller.credit.Load() > 0:
		w.Wait(p)
	case w.limit > 0 && w.pollForAWakeUp(p):
		w.poller.isOpen(w.poller.waits.Add(1), w.limit) // frequent waits earn a trial, however they end
	default:
		w.pollOrPark(p)
	}
}

// pollForAWakeUp leaves interrupts on, since switching them back costs a wake-up of its own.
func (w *Waiter) pollForAWakeUp(p Poller) (ready bool) {
	if w.timed.skips() {
		return false
	}
	ready, inTime := w.outlastWakeUp(p, 1)
	w.timed.note(ready && inTime)
	return ready
}

// outlastWakeUp polls for as long as a wake-up takes, and reads the clock after so many looks.
func (w *Waiter) outlastWakeUp(p Poller, looks int) (ready, inTime bool) {
	inTime = true
	for end := now() + min(wakeUpTime(), w.limit); !ready && inTime; inTime = now() < end {
		ready = p.Ready(looks)
	}
	return ready, inTime
}

// WorkedOnDevice is Worked for a ring on a device. While nobody polls, only a goroutine that the
// network has woken moves its positions, so a stream copies one ring at most before others have run.
func (w *Waiter) WorkedOnDevice(bytes int) {
	if w.poller.credit.Load() <= 0 {
		bytes = 0
	}
	w.Worked(bytes)
}

var (
	// crowd is how many calls take brief turns.
	crowd atomic.Int32
	// progress changes when one of them leaves or offers the core. If it stands still for a
	// turn, they have all looked in vain.
	progress atomic.Uint32
)

// leastCrowd is more calls than one connection has waiting. Those leave the offer of the core
// to the poller. On two cores 64 echoes were as fast with 1 and with 1000.
const leastCrowd = 4

func (w *Waiter) pollBriefly(p Poller) bool {
	if w.brief.skips() {
		return false
	}
	p.Polling(true)
	ready, slow := crowd.Load() == 0 && p.Ready(tightLooks), false
	if !ready {
		if slow = w.poller.cores.isContendedNow(); !slow {
			ready, slow = w.takeBriefTurns(p)
		}
	}
	if !ready && !slow && crowd.Load() == 0 {
		// The peer may have had to wake a thread. Giving up would wake one here too, and make
		// the peer give up in its turn.
		ready, _ = w.outlastWakeUp(p, tightLooks)
	}
	p.Polling(false)
	w.brief.note(ready && !slow)
	return ready
}

// takeBriefTurns shares the processor with the goroutines that wait for it, and wakes no thread.
func (w *Waiter) takeBriefTurns(p Poller) (ready, slow bool) {
	crowd.Add(1)
	defer crowd.Add(-1)
	defer progress.Add(1)
	for turn := 0; turn < briefTurns && !ready && !slow; turn++ {
		before := progress.Load()
		if w.turns++; w.turns%auditEvery != 0 {
			goyield()
		} else if at := now(); !yieldToNetpoll(at) {
			goyield()
			slow = now()-at > slowTurn*wakeUpTime()
		}
		if ready = p.Ready(1); !ready && crowd.Load() >= leastCrowd && progress.CompareAndSwap(before, before+1) {
			ready = w.poller.cores.offerToPeer() && p.Ready(1)
		}
	}
	return ready, slow
}

// A turn counts as empty if emptyTurns of it take less time than a wake-up. One in which no other
// goroutine has run takes 0.1 µs, and a wake-up 10.
const emptyTurns = 10

// handOver serves a goroutine that works alone, and whose peer waits for the same core. The poller
// would wake a thread at each turn, which then needs that core too: beside a busy loop an echo
// had a third of the rate. But where other goroutines run, that thread spares them a wake-up.
func (w *Waiter) handOver(p Poller) (ready bool) {
	if w.handing.skips() {
		return false
	}
	if at := now(); yieldToNetpoll(at) {
		ready = p.Ready(1)
	} else if goyield(); now()-at < wakeUpTime()/emptyTurns {
		w.poller.cores.offer(at)
		ready = p.Ready(1)
	}
	w.handing.note(ready)
	return ready
}
