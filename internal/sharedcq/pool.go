// Package sharedcq has the completion queues (CQs) that queue pairs share, and
// the poller of each. Streams and the groups of package verbs both use it, with
// pools of their own, so that neither waits for the other's handlers.
//
// Each queue pair has a slot: room for all its requests, so that the CQ cannot
// overrun. Its completions go to the slot's owner.
//
// Package verbs imports this one, so its types are parameters here: C is a
// completion and Q a native CQ.
package sharedcq

import (
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// Queue is a native CQ.
type Queue[C any] interface {
	Poll(batch []C) (int, error)
	Arm() error
	Entries() int
	Close() error
}

// Channel delivers the notifications of an armed CQ.
type Channel[Q any] interface {
	Next() (Q, error)
	SetDeadline(t time.Time) error
	Close() error
}

// Native is an open CQ, and how to use it.
type Native[C any, Q Queue[C]] struct {
	Queue Q
	// Room is how many entries may be reserved.
	Room int
	// Key returns the key of a completion's owner.
	Key func(c *C) Key
	// Channel is where the poller sleeps. Without one it spins.
	Channel Channel[Q]
	// Idle follows each empty poll of a poller that spins, with their number in a row.
	Idle func(empty uint)
	// PollerDone, if set, is the last call on the poller's goroutine, even if
	// the Opener has failed.
	PollerDone func()
	// Closed, if set, is called once Queue has been closed.
	Closed func()
}

// Opener opens a CQ. It runs on the goroutine that becomes the CQ's poller, and
// may lock that to its thread. The pool has so many others of the same name now,
// and has opened so many in all.
type Opener[C any, Q Queue[C]] func(others, opened int) (Native[C, Q], error)

// Pool opens shared CQs as they are needed, and closes each with its last slot.
// The CQs of one name can stand in for each other. The zero value works.
type Pool[Name comparable, C any, Q Queue[C]] struct {
	mu     sync.Mutex // taken before a CQ's mu
	open   map[Name][]*sharedCQ[C, Q]
	opened int
	slots  Key    // handed out so far
	past   Counts // of the CQs that are closed
}

// Reserve returns a slot of so many entries. If no CQ of that name has room it
// calls open, whose error it returns as it is.
func (p *Pool[Name, C, Q]) Reserve(name Name, entries int, open Opener[C, Q]) (*Slot[C, Q], error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	named := p.open[name]
	i := slices.IndexFunc(named, func(q *sharedCQ[C, Q]) bool { return q.hasRoom(entries) })
	if i < 0 {
		q, err := start(func() (Native[C, Q], error) { return open(len(named), p.opened) })
		if err != nil {
			return nil, err
		}
		if p.open == nil {
			p.open = make(map[Name][]*sharedCQ[C, Q])
		}
		i, p.open[name] = len(named), append(named, q)
		p.opened++
	}
	q := p.open[name][i]
	q.reserved.Add(int64(entries))
	p.slots++
	return &Slot[C, Q]{cq: q, generation: p.slots, giveBack: func() { p.giveBack(name, q, entries) }}, nil
}

func (p *Pool[Name, C, Q]) giveBack(name Name, q *sharedCQ[C, Q], entries int) {
	p.mu.Lock()
	unused := q.reserved.Add(-int64(entries)) == 0
	if unused {
		p.open[name] = slices.DeleteFunc(p.open[name], func(other *sharedCQ[C, Q]) bool { return other == q })
		if len(p.open[name]) == 0 {
			delete(p.open, name)
		}
		q.counters.addTo(&p.past)
	}
	p.mu.Unlock()
	if unused {
		q.close()
	}
}

// Counts is the work of a pool's data path.
type Counts struct {
	NativeCalls  uint64 // to post, to poll, to arm and to take a notification
	WorkRequests uint64 // sends and receives posted
	Completions  uint64 // failed ones included
	WakeUps      uint64 // of a CQ poller, by the device or otherwise
}

// Counts returns the totals so far.
func (p *Pool[Name, C, Q]) Counts() Counts {
	p.mu.Lock()
	defer p.mu.Unlock()
	total := p.past
	for _, named := range p.open {
		for _, q := range named {
			q.counters.addTo(&total)
		}
	}
	return total
}

// counters belong to one CQ, so that CQs share no cache line.
type counters struct {
	nativeCalls, workRequests, completions, wakeUps atomic.Uint64
}

func (c *counters) addTo(total *Counts) {
	total.NativeCalls += c.nativeCalls.Load()
	total.WorkRequests += c.workRequests.Load()
	total.Completions += c.completions.Load()
	total.WakeUps += c.wakeUps.Load()
}
