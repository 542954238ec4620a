package rdma

import (
	"fmt"
	"time"

	"github.com/go-rdma/rdma/internal/link"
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
// It runs only while sends are in flight or a writer waits for credit. It counts looks, not time, so that a
// process that was suspended does not blame the fabric. The driver's lock guards it.
type watchdog struct {
	limit    time.Duration
	timer    *time.Timer
	running  bool
	progress uint64 // send completions so far
	seen     uint64 // progress at the last look
	idle     int    // looks in a row without progress
	waited   int    // looks with nothing in flight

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

func (d *driver) startWatchdog() {
	dog := &d.dog
	if dog.running || d.err != nil {
		return
	}
	dog.running, dog.seen, dog.pulse = true, dog.progress, dog.path.pulse.Load()
	if dog.timer == nil {
		dog.timer = time.AfterFunc(dog.tick(), d.look)
	} else {
		dog.timer.Reset(dog.tick())
	}
}

// look also finds a tail word that came without a completion. The peer writes one only
// while it lacks receives, so the message that returns them sets this off.
func (d *driver) look() {
	d.qp.Poll()
	d.mu.Lock()
	defer d.mu.Unlock()
	dog := &d.dog
	dog.running = false
	switch {
	case d.err != nil:
		return
	case !d.inFlight():
		dog.idle, dog.silent = 0, 0
		if dog.waited++; d.sleepers[link.Credit].Load() != nil && dog.waited%stallTicks == 0 {
			d.flow.Probe()
		}
	case dog.expired():
		d.failLocked(fmt.Errorf("the peer's device acknowledged nothing for %v", dog.stalled().Round(time.Millisecond)), dog.stalled())
		return
	case dog.idle > 0:
		d.flow.Probe() // credit messages ask for no completion
	}
	if d.update(); d.sleepers[link.Credit].Load() != nil {
		d.startWatchdog()
	}
}
