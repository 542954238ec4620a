package rc

import (
	"fmt"
	"time"
)

// stallTicks is the number of looks without progress that fail a link. One more
// fits in the time limit, since a stall begins between two looks.
const stallTicks = 6

// watchdog fails a link whose sends are not being acknowledged. The device
// cannot be left to notice: Soft-RoCE retries for ever, and cards stretch the
// acknowledgement timeout as they like.
//
// It runs only while sends are in flight. It counts looks, not time, so that a
// process that was suspended does not blame the fabric. The link's lock guards it.
type watchdog struct {
	limit    time.Duration
	timer    *time.Timer
	running  bool
	progress uint64 // send completions so far
	seen     uint64 // progress at the last look
	idle     int    // looks in a row without progress
}

func (d *watchdog) tick() time.Duration { return d.limit / (stallTicks + 1) }

func (d *watchdog) stalled() time.Duration { return time.Duration(d.idle) * d.tick() }

func (d *watchdog) stop() {
	if d.timer != nil {
		d.timer.Stop()
	}
}

func (l *link) startWatchdog() {
	d := &l.dog
	if d.running {
		return
	}
	d.running, d.seen = true, d.progress
	if d.timer == nil {
		d.timer = time.AfterFunc(d.tick(), l.look)
	} else {
		d.timer.Reset(d.tick())
	}
}

func (l *link) look() {
	l.qp.Poll()
	l.mu.Lock()
	defer l.mu.Unlock()
	d := &l.dog
	d.running = false
	if l.err != nil {
		return
	}
	if d.progress != d.seen {
		d.idle = 0
	} else if d.idle++; d.idle == stallTicks {
		l.failLocked(fmt.Errorf("the peer's device acknowledged nothing for %v", d.stalled().Round(time.Millisecond)), d.stalled())
		return
	} else {
		l.flow.Confirm() // most sends ask for no completion
	}
	l.pump()
}
