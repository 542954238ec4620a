package rc

import (
	"fmt"
	"time"
)

// stallTicks is the number of looks without progress that fail a link. One more
// fits in the time limit, since a stall begins between two looks.
const stallTicks = 6

// congestedTicks replaces stallTicks while the path has a pulse. It is finite
// because a fabric can lose one queue pair's packets and carry the others.
const congestedTicks = 10 * stallTicks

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

	path   *path  // from the end of set-up until the link fails
	pulse  uint64 // the path's, at the last look
	silent int    // idle looks in a row without a pulse either
}

func (d *watchdog) tick() time.Duration { return d.limit / (stallTicks + 1) }

func (d *watchdog) stalled() time.Duration { return time.Duration(d.idle) * d.tick() }

func (d *watchdog) stop() {
	if d.timer != nil {
		d.timer.Stop()
	}
	if d.path != nil {
		d.path.leave()
		d.path = nil
	}
}

// expired counts one look, and reports whether it was one too many.
func (d *watchdog) expired() bool {
	d.idle++
	d.silent++
	if d.progress != d.seen {
		d.idle, d.silent = 0, 0
	} else if d.path.pulse.Load() != d.pulse {
		d.silent = 0
	}
	return d.silent == stallTicks || d.idle == congestedTicks
}

func (l *link) startWatchdog() {
	d := &l.dog
	if d.running {
		return
	}
	d.running, d.seen, d.pulse = true, d.progress, d.path.pulse.Load()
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
	if d.expired() {
		l.failLocked(fmt.Errorf("the peer's device acknowledged nothing for %v", d.stalled().Round(time.Millisecond)), d.stalled())
		return
	}
	if d.idle > 0 {
		l.flow.Confirm() // most sends ask for no completion
	}
	l.pump()
}
