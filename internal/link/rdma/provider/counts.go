package provider

import (
	"sync"
	"sync/atomic"
)

// Counts is the work of the data path since the provider was made.
type Counts struct {
	NativeCalls  uint64 // to post, to poll, to arm and to take a notification
	WorkRequests uint64 // sends and receives posted
	Completions  uint64 // failed ones included
	WakeUps      uint64 // of a reaper, by the device or otherwise
}

// Counts returns the totals so far.
func (p *Provider) Counts() Counts {
	t := &p.tally
	t.mu.Lock()
	defer t.mu.Unlock()
	total := t.closed
	for c := range t.open {
		c.addTo(&total)
	}
	return total
}

// counters belong to one completion queue, so that queues share no cache line.
type counters struct {
	nativeCalls, workRequests, completions, wakeUps atomic.Uint64
}

func (c *counters) addTo(total *Counts) {
	total.NativeCalls += c.nativeCalls.Load()
	total.WorkRequests += c.workRequests.Load()
	total.Completions += c.completions.Load()
	total.WakeUps += c.wakeUps.Load()
}

// tally knows the counters of all of a provider's queues, past and present.
type tally struct {
	mu     sync.Mutex
	open   map[*counters]struct{}
	closed Counts
}

func (t *tally) add(c *counters) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.open == nil {
		t.open = make(map[*counters]struct{})
	}
	t.open[c] = struct{}{}
}

func (t *tally) retire(c *counters) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.open, c)
	c.addTo(&t.closed)
}
