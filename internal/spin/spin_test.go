package spin

import (
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

// peer answers after some polls, or never. It counts how it is waited for.
type peer struct {
	after          int // calls of Ready; negative for never
	sleep          time.Duration
	calls          int
	polled, parked int
	tight          int // waits
	counted        bool
}

func (p *peer) Polling(on bool) {
	if on {
		p.polled++
		p.calls, p.counted = 0, false
	}
}

func (p *peer) Ready(n int) bool {
	if n > 1 {
		if !p.counted {
			p.tight++
		}
		p.counted = true
		return p.after == 0
	}
	p.calls++
	return p.after >= 0 && p.calls >= p.after
}

func (p *peer) Park() {
	p.parked++
	time.Sleep(p.sleep)
}

func wait(w Waiter, p *peer, times int) Waiter {
	for range times {
		w.Wait(p)
	}
	return w
}

func TestSwitchedOffNeverPolls(t *testing.T) {
	p := &peer{}
	wait(NewWaiter(0), p, 10)
	assert.Equal(t, peer{parked: 10}, *p)
}

func TestPromptPeerIsNeverSleptFor(t *testing.T) {
	p := &peer{}
	wait(Waiter{limit: time.Hour, credit: time.Hour}, p, 1000)
	assert.Zero(t, p.parked)
	assert.Equal(t, 1000, p.tight)
}

func TestTightPollingIsDroppedWhereItFails(t *testing.T) {
	p := &peer{after: 2}
	wait(Waiter{limit: time.Hour, credit: time.Hour}, p, 1000)
	assert.Zero(t, p.parked)
	assert.Less(t, p.tight, 15)
}

func TestSlowPeerIsPolledForOnce(t *testing.T) {
	p := &peer{after: -1, sleep: 2 * activeWait}
	w := wait(NewWaiter(50*time.Microsecond), p, 20)
	assert.Equal(t, 1, p.polled)
	assert.Equal(t, 20, p.parked)

	// It is polled for again once it has become quick.
	p = &peer{}
	for deadline := time.Now().Add(time.Minute); p.polled == 0 && time.Now().Before(deadline); {
		w = wait(w, p, 1)
	}
	assert.Positive(t, p.polled)
	assert.Positive(t, p.parked)
}

// sluggish makes each turn take as long as a crowd would.
type sluggish struct{ peer }

func (s *sluggish) Ready(n int) bool {
	for end := now() + saving; now() < end; {
		runtime.Gosched()
	}
	return s.peer.Ready(n)
}

func TestWaitInACrowdIsCountedInTurns(t *testing.T) {
	turns := func(others int32, limit time.Duration) (most int) {
		yielding.Add(others)
		defer yielding.Add(-others)
		for range 100 { // a busy machine ends some waits early
			p, w := &sluggish{peer{after: -1}}, Waiter{limit: limit, credit: time.Hour}
			w.Wait(p)
			most = max(most, p.calls)
		}
		return most
	}
	assert.Equal(t, minTurns, turns(0, 2*saving))
	assert.Equal(t, crowdTurns, turns(63, 2*saving))
	assert.Equal(t, minTurns, turns(63, saving), "under a quota")
}

func TestACrowdOffersTheCoreOncePerInterval(t *testing.T) {
	defer offers.shutUntil(0)
	at := now() + time.Hour
	assert.True(t, offers.pass(at, offerEvery))
	assert.False(t, offers.pass(at+offerEvery-1, offerEvery))
	assert.True(t, offers.pass(at+offerEvery, offerEvery))
}
