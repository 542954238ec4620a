package conn

import (
	"time"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// A writer at a full ring judges its reader once in each period. It overflows after one period
// in which nothing is read, or slowPeriods in a row in which too little is.
const (
	// slowPeriods allows for a reader that has spent most of one waiting for a core.
	slowPeriods = 2
	// enoughRead in a period, or a quarter of a smaller ring, is not too little. In 20 ms that
	// is 6.5 MB/s, at which a link saves nothing over TCP.
	enoughRead = 128 << 10
	// kernelsBuffer is about what TCP takes ahead of its reader: the default limit of tcp_wmem.
	kernelsBuffer = 4 << 20
	// againFactor lengthens the period while the reader is still far back in the last overflow.
	// Without it a slow reader would never catch up with the ring.
	againFactor = 12
)

// stallClock times the periods. The writer's turn guards it.
type stallClock struct {
	timer    *time.Timer
	running  bool
	endsAt   time.Time
	length   time.Duration // of the last period, or zero if this run has had none
	credited ringbuf.Pos   // at its start
	slow     int           // periods in a row
}

// period is what a writer knows when one has ended.
type period struct {
	length, usual time.Duration
	read          int // by the peer during it
	window        int // of the ring
	unread        int // in the ring now
	unconfirmed   int // of those
	want          int // the rest of the call
	hasDeadline   bool
	left          time.Duration // until the deadline
}

// isSlow reports whether the reader has held the writer up where TCP would not have.
func (p period) isSlow() bool {
	switch {
	case p.unconfirmed > p.unread/4: // the link is the slow part
		return false
	case p.read < min(p.window/4, enoughRead):
		return true
	case !p.hasDeadline:
		return false
	}
	need := min(p.want, kernelsBuffer)
	if p.left < 4*p.usual { // more calls may have to fit before the same deadline
		need = kernelsBuffer
	}
	return float64(p.read)*p.left.Seconds() < float64(need)*p.length.Seconds()
}

// judge reports whether the writer should overflow after p.
func (c *stallClock) judge(p period) bool {
	if c.slow++; !p.isSlow() {
		c.slow = 0
	}
	return c.slow >= slowPeriods || p.read == 0 && p.unconfirmed == 0
}

// isStalled is called before each wait for credit, by a call that has want bytes left. The
// timer is seldom touched, since it runs on while credit comes.
func (s *stream) isStalled(want int) bool {
	w, c := &s.wr, &s.wr.stall
	if w.lease.Claimed() {
		return false
	}
	left, hasDeadline := w.timeLeft()
	if c.running && (!hasDeadline || time.Until(c.endsAt) <= left/2) {
		return false
	}
	credit, length := w.ring.Credited(), s.member.Timing().Overflow
	if !c.running && c.length > 0 && c.judge(period{
		length: c.length, usual: length, read: int(credit - c.credited), window: w.ring.Window(),
		unread: int(w.published - credit), unconfirmed: s.unconfirmed(), want: want, hasDeadline: hasDeadline, left: left,
	}) {
		c.length, c.slow = 0, 0
		return true
	}
	// More than the run's own record waits in the socket only if the peer's is full.
	if w.lease.overflows > 0 && credit <= w.start && sock.HealthOf(s.lifeline).Unsent > wire.RecordSize {
		length *= againFactor
	}
	length = w.shortened(length)
	c.running, c.length, c.endsAt, c.credited = true, length, time.Now().Add(length), credit
	if c.timer == nil {
		c.timer = time.AfterFunc(length, func() { w.raise(clockFired) })
	} else {
		c.timer.Reset(length)
	}
	return false
}

// unconfirmed returns how much of what was published the peer's device may lack.
func (s *stream) unconfirmed() int {
	if s.isConfirmed() {
		return 0
	}
	return int(s.wr.published - max(s.wr.confirmed, s.wr.ring.Credited()))
}
