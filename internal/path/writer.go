package path

import "github.com/go-rdma/rdma/internal/wire"

// MaxSend is the most payload of one send on the lifeline. A link that has come
// meanwhile is taken after it.
const MaxSend = 1 << 20

// Proposal numbers a writer's proposals, so that the answer to one that was withdrawn
// is not taken for the next one's.
type Proposal uint32

// Writer is the path state of the outgoing direction.
//
// Every send on the lifeline is a Begin, which says what to send, and a Sent, which
// says how much of it the kernel took. One send is in progress at a time.
type Writer struct {
	state    State
	offset   wire.Offset // of the next byte; in a run on a link, of its first
	proposal Proposal
	marker   wire.Marker
	opening  opening

	owed []byte       // goes to the lifeline before anything else
	due  int          // how much of owed must go even if no more is written
	left int          // payload that the last data record still lacks
	run  wire.LeaseID // named by the last link record, which may be in owed

	overflowed bool // and no record has said so yet

	sending bool
	record  wire.Record // that this send adds behind owed, if any
	added   int         // its bytes, and the marker's
}

// State returns the writer's state.
func (w *Writer) State() State { return w.state }

// Offset returns how many bytes have been written, apart from a run in progress.
func (w *Writer) Offset() wire.Offset { return w.offset }

// Opening returns the first bytes that have been written bare.
func (w *Writer) Opening() []byte { return w.opening.bytes[:w.opening.n] }

// Propose begins the marker step at Offset, if the writer is bare and between sends.
func (w *Writer) Propose() (p Proposal, ok bool) {
	if w.state != Bare || w.sending {
		return 0, false
	}
	w.state = Proposed
	w.proposal++
	return w.proposal, true
}

// Awaits reports whether p is the proposal that waits for its answer.
func (w *Writer) Awaits(p Proposal) bool { return w.state == Proposed && w.proposal == p }

// Accept arms the marker, unless the proposal has been withdrawn.
func (w *Writer) Accept(p Proposal, m wire.Marker) bool {
	if !w.Awaits(p) {
		return false
	}
	w.state, w.marker = Armed, m
	return true
}

// Withdraw gives up a proposal, and reports whether there was one. Unless the reader
// has refused it, the reader must be told.
func (w *Writer) Withdraw() bool {
	if w.state != Proposed {
		return false
	}
	w.state = Bare
	return true
}

// MarkAlone makes an armed marker due without bytes behind it, which is safe only
// inside Dial.
func (w *Writer) MarkAlone() {
	if w.state == Armed && !w.sending {
		w.state, w.owed, w.due = Framed, w.marker.Append(w.owed), wire.MarkerSize
	}
}

// Owes reports whether bytes must still go to the lifeline although no more may be
// written. Until they have, a FIN would cut the stream short.
func (w *Writer) Owes() bool { return w.due > 0 }

// Begin starts a send for n bytes of the program's. It returns what to send first,
// and how many of the n follow. With a lease they go to its ring instead, as soon as
// they can: the send then leads to OnLink. With n zero it sends what the writer owes.
// The state is neither Proposed nor OnLink.
func (w *Writer) Begin(n int, lease wire.LeaseID) (prefix []byte, payload int) {
	w.sending, w.record, w.added = true, wire.Record{}, 0
	n = min(n, MaxSend)
	switch {
	case n == 0:
		return w.owed[:w.due], 0
	case w.state == Bare:
		return nil, n
	case w.left > 0:
		return w.owed, min(n, w.left)
	case w.run != 0:
		return w.owed, 0
	case lease != 0:
		w.record = wire.Record{Offset: w.offset, Lease: lease}
	default:
		w.record = wire.Record{Offset: w.offset, Length: n, Overflow: w.overflowed}
	}
	before := len(w.owed)
	if w.state == Armed {
		w.owed = w.marker.Append(w.owed)
	}
	w.owed = w.record.Append(w.owed)
	w.added = len(w.owed) - before
	return w.owed, w.record.Length
}

// Sent ends a send of which the kernel took n bytes, and returns how many of those
// were the program's. payload holds at least the first of them, if they are known.
func (w *Writer) Sent(n int, payload []byte) int {
	w.sending = false
	if before := len(w.owed) - w.added; n <= before {
		w.owed = w.owed[:before] // a record that has not begun is taken back
	} else if w.added > 0 {
		if w.state == Armed {
			w.state, w.due = Framed, wire.MarkerSize
		}
		w.left, w.run, w.overflowed = w.record.Length, w.record.Lease, false
	}
	paid := min(n, len(w.owed))
	n, w.due = n-paid, max(0, w.due-paid)
	if paid < len(w.owed) {
		w.owed = w.owed[paid:]
		return 0
	}
	if w.owed = w.owed[:0]; cap(w.owed) > 4*wire.MarkerSize {
		w.owed = nil
	}
	switch {
	case w.state == Bare:
		w.opening.add(w.offset, payload[:min(n, len(payload))])
	case w.run != 0:
		w.state = OnLink
	default:
		w.left -= n
	}
	w.offset += wire.Offset(n)
	return n
}

// Run returns the lease of the run in progress.
func (w *Writer) Run() wire.LeaseID { return w.run }

// Overflow ends a run of n bytes that have all arrived, on a link that stays sound.
func (w *Writer) Overflow(n uint64) {
	w.EndRun(n, nil)
	w.overflowed = true
}

// EndRun ends a run that has put n bytes into its ring. unconfirmed holds the last of
// them, which may not have arrived, and which the writer then owes to the lifeline.
func (w *Writer) EndRun(n uint64, unconfirmed []byte) {
	w.state, w.run = Framed, 0
	w.offset += wire.Offset(n)
	if len(unconfirmed) > 0 {
		again := wire.Record{Offset: w.offset - wire.Offset(len(unconfirmed)), Length: len(unconfirmed)}
		w.owed = append(again.Append(w.owed), unconfirmed...)
		w.due = len(w.owed)
	}
}
