package ringbuf

import "fmt"

// The bounds of the number of receives that one end keeps posted. Below the
// minimum, credit messages could use up the receives that they are to return.
const (
	MinReceives = 6
	MaxReceives = creditMask
)

// burstLength is how many messages go out unanswered before small ones merge.
// Requests and replies never get that far, so they are never held back.
const burstLength = 8

// Limits are the sizes of a Flow's ring and queues.
type Limits struct {
	Ring         Size
	Sends        int // depth of the local send queue; at least 1
	Receives     int // receives that this end has posted
	PeerReceives int // receives that the peer has posted
}

// Seq numbers the requests of a send queue. It wraps.
type Seq uint16

// Request is a write to post: the bytes of Span go from the local mirror to the
// same place in the peer's ring.
type Request struct {
	Span      Span
	Seq       Seq
	Signal    bool // ask for a completion, and report it with Completed
	Notify    bool // carry Immediate, which uses up one of the peer's receives
	Immediate Immediate
}

// Flow decides what a queue pair sends for both directions of a stream.
//
// Three things run out, and each is counted on its own:
//
//   - Ring bytes. The Writer keeps within them; Flow carries the credit.
//   - The peer's receives. One is kept for the end marker. Of the others, the
//     last goes only to a message that returns a worthwhile number of receives,
//     so two ends that are both short can still resupply each other, and credit
//     messages cannot provoke each other for ever.
//   - The send queue, which only local completions free. A peer's credit proves
//     nothing about it, since credit can overtake the completion.
//
// After any call, post what Repost and then Next return until they run dry.
type Flow struct {
	limits Limits

	// The outgoing stream.
	published Mark
	sent      Mark // handed to the send queue
	credited  Pos
	slots     int  // the peer's receives that are ours to use, less the end marker's
	burst     int  // data messages since data last came in
	unmarked  bool // bytes have gone out that only the end marker will announce

	// The incoming stream.
	arrived  Mark
	released Pos
	returned Pos // as much of released as the peer has been told
	used     int // receives consumed and not posted again
	owed     int // receives posted again that the peer has not been told of

	// The send queue.
	posted    Seq
	signalled Seq
	completed Seq
	dataAhead int // requests that must complete before all data is confirmed
	confirm   bool
}

// NewFlow returns the flow of a stream on which nothing has been sent. The
// error is about the peer's limits.
func NewFlow(l Limits) (*Flow, error) {
	if l.PeerReceives < MinReceives || l.PeerReceives > MaxReceives {
		return nil, fmt.Errorf("%w: it has %d receives, outside %d to %d",
			ErrProtocol, l.PeerReceives, MinReceives, MaxReceives)
	}
	return &Flow{limits: l, slots: l.PeerReceives - 1}, nil
}

// CedeSends gives n places in the send queue to another user of it, and reports
// whether there were that many to spare.
func (f *Flow) CedeSends(n int) bool {
	if f.limits.Sends-n <= f.InFlight() {
		return false
	}
	f.limits.Sends -= n
	return true
}

// Publish records that the mirror is filled up to m.
func (f *Flow) Publish(m Mark) { f.published = m }

// Release records that the ring has been read up to pos.
func (f *Flow) Release(pos Pos) { f.released = pos }

// Confirm asks for a completion that covers everything posted so far.
func (f *Flow) Confirm() { f.confirm = f.signalled != f.posted }

// Arrived returns how far the peer has filled the ring.
func (f *Flow) Arrived() Mark { return f.arrived }

// Credited returns how far the peer is known to have read.
func (f *Flow) Credited() Pos { return f.credited }

// InFlight returns the number of requests that are not known to have arrived.
func (f *Flow) InFlight() int { return int(f.posted - f.completed) }

// Delivered reports whether every published byte is known to be in the peer's
// ring and announced to it, and whether the end marker has arrived too.
func (f *Flow) Delivered() (data, end bool) {
	data = f.sent.Pos() == f.published.Pos() && f.dataAhead == 0 && !f.unmarked
	return data, data && f.sent.Ended() && f.InFlight() == 0
}

// Backlogged reports whether something waits for a completion to be sent.
func (f *Flow) Backlogged() bool {
	return f.sent != f.published || f.bytesDue() || f.receivesDue()
}

// Completed records the completion of the signalled request seq.
func (f *Flow) Completed(seq Seq) {
	f.dataAhead = max(0, f.dataAhead-int(seq-f.completed))
	f.completed = seq
}

// Received records a write-with-immediate from the peer.
func (f *Flow) Received(imm Immediate) error {
	arrived := f.arrived + At(Pos(imm.length()))
	if imm.isEnd() {
		arrived = EndAt(imm.final(f.arrived.Pos()))
	}
	if f.arrived.Ended() && (imm.isEnd() || arrived != f.arrived) {
		return fmt.Errorf("%w: it wrote after the end of its stream", ErrProtocol)
	}
	if limit := f.returned + Pos(f.limits.Ring); arrived.Pos() > limit {
		return fmt.Errorf("%w: it wrote to %d with credit up to %d", ErrProtocol, arrived.Pos(), limit)
	}
	if imm.isEnd() {
		f.arrived = arrived // its receive was kept apart, and is not needed again
		return nil
	}

	if f.used++; f.used+f.owed >= f.limits.Receives {
		return fmt.Errorf("%w: it sent more messages than it had receives for", ErrProtocol)
	}
	credited, slots := f.credited+Pos(imm.units())*f.unit(), f.slots+imm.receives()
	if credited > f.sent.Pos() || slots >= f.limits.PeerReceives {
		return fmt.Errorf("%w: it returned more credit than was spent", ErrProtocol)
	}
	if arrived != f.arrived {
		f.burst = 0
	}
	f.arrived, f.credited, f.slots = arrived, credited, slots
	return nil
}

// Repost returns how many receives to post now. They go in batches.
func (f *Flow) Repost() int {
	if f.used < max(1, f.limits.Receives/4) {
		return 0
	}
	n := f.used
	f.used, f.owed = 0, f.owed+n
	return n
}

// Next returns the next request to post, if there is one.
func (f *Flow) Next() (Request, bool) {
	if f.InFlight() == f.limits.Sends {
		return Request{}, false
	}
	var r Request
	unsent := f.published.Pos() - f.sent.Pos()
	merging := f.burst >= burstLength && unsent < f.mergeSize() && !f.published.Ended()
	switch {
	case unsent > 0 && f.slots > 1 && (!merging || f.signalled == f.completed):
		r = f.notify(f.takeData())
		r.Signal = merging // what is written meanwhile waits for this completion
		f.burst = min(f.burst+1, burstLength)
	case unsent > 0 && f.published.Ended():
		// The end marker will announce these bytes, so that finishing a stream
		// takes nothing of the peer but its device.
		r.Span, f.unmarked = f.takeData(), true
	case unsent == 0 && f.sent != f.published:
		r = Request{Notify: true, Immediate: endImmediate(f.sent.Pos()), Signal: true}
		f.sent = f.published
	case f.slots > 1 && f.bytesDue(), f.slots > 0 && f.receivesDue():
		r = f.notify(Span{})
	case f.confirm:
		r.Signal = true
	default:
		return Request{}, false
	}

	f.posted++
	r.Seq = f.posted
	if r.Signal || int(f.posted-f.signalled) >= max(1, f.limits.Sends/2) {
		r.Signal, f.signalled, f.confirm = true, f.posted, false
	}
	if r.Span.Length > 0 || f.unmarked {
		f.dataAhead = f.InFlight()
	}
	f.unmarked = f.unmarked && !f.sent.Ended()
	return r, true
}

// takeData returns the next run of unsent bytes and counts it as sent.
func (f *Flow) takeData() Span {
	span := f.limits.Ring.Span(f.sent.Pos(), f.published.Pos())
	span.Length = min(span.Length, maxMessage)
	f.sent += At(Pos(span.Length))
	return span
}

// notify returns a request that announces span and returns all credit there is.
func (f *Flow) notify(span Span) Request {
	units := (f.released - f.returned) / f.unit()
	imm := dataImmediate(span.Length, int(units), f.owed)
	f.returned += units * f.unit()
	f.owed = 0
	f.slots--
	return Request{Span: span, Notify: true, Immediate: imm}
}

func (f *Flow) unit() Pos { return Pos(f.limits.Ring / unitsPerRing) }

// mergeSize is the amount of unsent data that is worth a message of its own.
func (f *Flow) mergeSize() Pos { return min(16<<10, Pos(f.limits.Ring/4)) }

// bytesDue reports whether ring credit is worth a message of its own: a quarter
// of the ring is, and any at all when the peer has used up what it had. The
// receiver can tell that for itself, so a blocked writer need not ask.
func (f *Flow) bytesDue() bool {
	free := f.released - f.returned
	blocked := f.arrived.Pos()-f.returned == Pos(f.limits.Ring)
	return !f.arrived.Ended() && (free >= Pos(f.limits.Ring/4) || blocked && free >= f.unit())
}

// receivesDue reports whether enough receives are owed for a message of their own.
// That is more than one batch and more than two, or the credit messages in an
// exchange of requests and replies would keep each other going.
func (f *Flow) receivesDue() bool { return f.owed >= f.limits.Receives/2 }
