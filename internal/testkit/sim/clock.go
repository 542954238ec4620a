package sim

import (
	"cmp"
	"runtime"
	"slices"
	"time"
)

// pauseEvery is the mean number of events between two of Config.Pauses.
const pauseEvery = 256

// turn is the network's time: how often its goroutine has yielded.
type turn uint64

type event struct {
	due turn
	run func()
}

// clock holds what is yet to happen. Its goroutine exists only while there is
// something.
type clock struct {
	now     turn
	events  []event // the latest first
	running bool
}

// later has run called under the lock after a delay, of which each order of
// magnitude is as likely as the next. Events overtake each other freely.
func (n *Network) later(run func()) {
	c := &n.clock
	due := c.now + turn(n.random.IntN(1<<n.random.IntN(n.config.Slowness+1)))
	i, _ := slices.BinarySearchFunc(c.events, due, func(e event, due turn) int { return cmp.Compare(due, e.due) })
	c.events = slices.Insert(c.events, i, event{due, run})
	if !c.running {
		c.running = true
		go n.runClock()
	}
}

func (n *Network) runClock() {
	n.mu.Lock()
	defer n.mu.Unlock()
	c := &n.clock
	for len(c.events) > 0 {
		last := len(c.events) - 1
		switch next := c.events[last]; {
		case next.due > c.now:
			c.now++
			n.unlocked(runtime.Gosched)
		case n.config.Pauses && n.oneIn(pauseEvery):
			n.unlocked(func() { time.Sleep(time.Millisecond) })
		default:
			c.events = slices.Delete(c.events, last, last+1)
			next.run()
		}
	}
	c.running = false
	n.changed.Broadcast()
}
