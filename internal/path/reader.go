package path

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"slices"

	"github.com/go-rdma/rdma/internal/wire"
)

// Step is what a reader does next.
type Step uint8

// The steps.
const (
	// TakeHeld: Take has bytes.
	TakeHeld Step = iota
	// ReadDirect: read up to Direct bytes from the lifeline into the program's
	// buffer, and call Received.
	ReadDirect
	// ReadSpare: read from the lifeline into Spare, and call Hold.
	ReadSpare
	// AwaitMarker is ReadSpare for the rest of what may be a marker. A withdrawal
	// can end the wait too, and after a FIN only that or Unsettled can.
	AwaitMarker
	// ReturnToken: a marker has come, and TakeToken has the writer's token.
	ReturnToken
	// ReadRing: read the ring of the lease that Run names, and then call EndRun.
	ReadRing
	// EOF: the stream has ended, after all its bytes.
	EOF
	// Reset: the stream may have been cut short, for the reason that Err gives.
	Reset
)

const (
	// spareSize lets one read take a record and a short message behind it.
	spareSize = 512
	// skipSize is the spare room while bytes that have come before are dropped.
	skipSize = 32 << 10
)

var errMarkerCut = errors.New("the peer's marker was cut short")

// Reader is the path state of the incoming direction.
//
// Expect and Withdrawn may come while a read from the lifeline is in progress.
type Reader struct {
	state   State
	offset  wire.Offset // of the next byte; in a run on a link, of its first
	opening opening

	buf  []byte // held lies in it
	held []byte // read from the lifeline, and not yet looked at or taken

	markerAt wire.Offset
	hash     wire.Token
	token    wire.Token
	found    bool // token waits for TakeToken

	skip, left int // of a data record: bytes that have come before, and new ones
	run        wire.LeaseID

	ended bool  // the lifeline has nothing more
	err   error // why it has not, unless that was a FIN; or why the reader is Broken
}

// State returns the reader's state.
func (r *Reader) State() State { return r.state }

// Opening returns the first bytes that have been delivered bare.
func (r *Reader) Opening() []byte { return r.opening.bytes[:r.opening.n] }

// Expect accepts a proposal, unless the reader is past its offset or its marker. It
// replaces an earlier one, which the writer must have withdrawn: the marker of a
// proposal that is replaced, or Withdrawn, is delivered as data.
func (r *Reader) Expect(at wire.Offset, hash wire.Token) bool {
	if r.state != Bare && r.state != Expecting || at < r.offset {
		return false
	}
	r.state, r.markerAt, r.hash = Expecting, at, hash
	return true
}

// Withdrawn records that no marker will come.
func (r *Reader) Withdrawn() {
	if r.state == Expecting {
		r.state = Bare
	}
}

// Glimpse takes the lifeline's next bytes, which stay there, and ends the wait for a marker
// that they rule out.
func (r *Reader) Glimpse(next []byte) {
	n := min(len(next), len(r.hash))
	if r.state == Expecting && r.offset == r.markerAt && len(r.held) == 0 && !bytes.Equal(next[:n], r.hash[:n]) {
		r.state = Bare
	}
}

// Holds reports whether bytes have been read from the lifeline and not yet taken.
func (r *Reader) Holds() bool { return len(r.held) > 0 }

// Unsettled breaks a reader whose step is AwaitMarker, and for which neither the rest
// nor a withdrawal can be expected any more. A lost session alone does not show that:
// the rest of a true marker still comes on the lifeline.
func (r *Reader) Unsettled() {
	if r.Next() == AwaitMarker {
		r.Break(errMarkerCut)
	}
}

// Break resets the stream. Only the first cause is kept.
func (r *Reader) Break(cause error) {
	if r.state != Broken {
		r.state, r.err, r.held, r.found = Broken, cause, nil, false
	}
}

// Ended records the end of the lifeline: a FIN if cause is nil.
func (r *Reader) Ended(cause error) {
	if !r.ended && r.state != Broken {
		r.ended, r.err = true, cause
	}
}

// HasEnded reports whether Ended has been called.
func (r *Reader) HasEnded() bool { return r.ended }

// Err returns the cause of the step Reset.
func (r *Reader) Err() error { return r.err }

// RunEnd is what the lifeline has said so far of a run on a link.
type RunEnd uint8

// What it may have said.
const (
	GoesOn     RunEnd = iota // nothing, or only a part of a record
	Overflowed               // the run has a known length, and its link is sound
	Left                     // the writer has left the link, whose ring shows the length once it has stopped
)

// RunEnd looks at the record that is held during a run on a link. length is valid with Overflowed.
func (r *Reader) RunEnd() (end RunEnd, length uint64) {
	if len(r.held) < wire.RecordSize {
		return GoesOn, 0
	}
	record, err := wire.ParseRecord((*[wire.RecordSize]byte)(r.held))
	if err != nil || !record.Overflow || record.Offset < r.offset {
		return Left, 0
	}
	return Overflowed, uint64(record.Offset - r.offset)
}

// Next looks at what is held, and returns the next step.
func (r *Reader) Next() Step {
	if r.state == Expecting && r.offset == r.markerAt && !r.matchMarker() {
		return AwaitMarker
	}
	if r.found {
		return ReturnToken
	}
	r.parseRecords()
	switch {
	case r.state == Broken:
		return Reset
	case r.state == OnLink:
		return ReadRing
	case len(r.held) > 0 && r.Direct() > 0:
		return TakeHeld
	case r.ended && r.err != nil:
		r.Break(r.err)
		return Reset
	case r.ended:
		return EOF // a writer that ends within a record has not counted the rest
	case r.Direct() > 0:
		return ReadDirect
	default:
		return ReadSpare
	}
}

// matchMarker reports false if what is held is a part of the marker.
func (r *Reader) matchMarker() bool {
	n := min(len(r.held), len(r.hash))
	switch {
	case n == 0:
	case !bytes.Equal(r.held[:n], r.hash[:n]):
		r.state = Bare
	case len(r.held) >= wire.MarkerSize:
		r.state, r.token, r.found = Framed, wire.Token(r.held[n:]), true
		r.held = r.held[wire.MarkerSize:]
	case r.ended && r.err != nil:
		r.Break(r.err) // a writer that resets sends no withdrawal
	case r.ended && n == len(r.hash):
		r.Break(errMarkerCut)
	default:
		return false
	}
	return true
}

func (r *Reader) parseRecords() {
	for r.state == Framed {
		n := min(r.skip, len(r.held))
		r.held, r.skip = r.held[n:], r.skip-n
		if r.skip+r.left > 0 || len(r.held) < wire.RecordSize {
			return
		}
		record, err := wire.ParseRecord((*[wire.RecordSize]byte)(r.held))
		r.held = r.held[wire.RecordSize:]
		switch {
		case err != nil:
			r.Break(err)
		case record.Offset > r.offset, record.Lease != 0 && record.Offset != r.offset:
			r.Break(fmt.Errorf("the peer goes on at byte %d after %d", record.Offset, r.offset))
		case record.Lease != 0:
			r.state, r.run = OnLink, record.Lease
		default:
			r.skip = int(min(r.offset-record.Offset, wire.Offset(record.Length)))
			r.left = record.Length - r.skip
		}
	}
}

// Direct returns how many of the lifeline's next bytes are the program's for certain.
func (r *Reader) Direct() int {
	switch {
	case r.state == Bare:
		return math.MaxInt
	case r.state == Expecting:
		return int(min(r.markerAt-r.offset, math.MaxInt32))
	case r.state == Framed && r.skip == 0:
		return r.left
	default:
		return 0
	}
}

// Received takes the result of a direct read, and returns how much of it is the
// program's. That is less if a marker has come to be expected meanwhile.
func (r *Reader) Received(p []byte) int {
	n := min(len(p), r.Direct())
	r.deliver(p[:n])
	if n < len(p) {
		r.buf = slices.Clone(p[n:])
		r.held = r.buf
	}
	return n
}

// Spliced takes the result of a direct read whose n bytes have not been seen. They lie
// behind the opening, and no call has come between it and the Direct that allowed them.
func (r *Reader) Spliced(n int) {
	if r.state == Framed {
		r.left -= n
	}
	r.offset += wire.Offset(n)
}

// Take copies held bytes of the program's to p.
func (r *Reader) Take(p []byte) int {
	n := copy(p, r.held[:min(len(r.held), r.Direct())])
	r.held = r.held[n:]
	if len(r.held) == 0 && len(r.buf) != spareSize {
		r.buf, r.held = nil, nil // it can be as large as the program's buffer
	}
	r.deliver(p[:n])
	return n
}

func (r *Reader) deliver(p []byte) {
	if r.state == Framed {
		r.left -= len(p)
	} else {
		r.opening.add(r.offset, p)
	}
	r.offset += wire.Offset(len(p))
}

// Spare returns room for bytes that the reader has to look at.
func (r *Reader) Spare() []byte {
	size := spareSize
	if r.skip > spareSize {
		size = skipSize
	}
	if len(r.held) >= size {
		size = len(r.held) + spareSize
	}
	if len(r.buf) != size {
		r.buf = make([]byte, size)
	}
	r.held = r.buf[:copy(r.buf, r.held)]
	return r.buf[len(r.held):]
}

// Hold takes the first n bytes of Spare.
func (r *Reader) Hold(n int) {
	if r.state != Broken {
		r.held = r.held[:len(r.held)+n]
	}
}

// TakeToken returns the token of the step ReturnToken.
func (r *Reader) TakeToken() wire.Token {
	r.found = false
	return r.token
}

// Run returns the lease of the run in progress.
func (r *Reader) Run() wire.LeaseID { return r.run }

// EndRun ends a run whose ring has given n bytes, and will give no more.
func (r *Reader) EndRun(n uint64) {
	if r.state == OnLink {
		r.state, r.run = Framed, 0
		r.offset += wire.Offset(n)
	}
}
