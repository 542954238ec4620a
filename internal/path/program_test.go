package path

import (
	"errors"
	"fmt"

	"github.com/go-rdma/rdma/internal/wire"
)

// The model's programs: what they write, read and close.

// Writing.

func (e *end) startWrite(p []byte) bool {
	e.writing, e.rest = true, string(p)
	e.peer.writtenTo = e.peer.closing
	return true
}

func (e *end) canWrite() bool { return e.usable() && !e.writing && !e.halfClosed && e.sendErr == nil }

func (e *end) plain(n int) []byte {
	p := make([]byte, min(n, 60))
	for i := range p {
		p[i] = byte(uint32(len(e.log)+i+1+1000*e.side) * 2654435761 >> 16 % 0xff)
	}
	return p
}

func (e *end) write(n int) bool { return e.canWrite() && e.startWrite(e.plain(n)) }

// mimic writes the start of the very hash that the reader may expect at this offset.
func (e *end) mimic(n int) bool {
	hash, from := &markers[e.side][e.proposals].Hash, len(e.log)-e.proposedAt
	last := len(hash) - 1
	return e.canWrite() && from < last && e.startWrite(hash[from:from+min(n, last-from)])
}

// forge writes a whole marker and a record, one byte late.
func (e *end) forge(int) bool {
	if !e.canWrite() {
		return false
	}
	e.note(copiedMarker, e.peer.Reader.State() == Expecting)
	record := wire.Record{Offset: wire.Offset(len(e.log) + 1), Lease: 1}
	return e.startWrite(record.Append(markers[e.side][e.proposals].Append(e.plain(1))))
}

// owing reports whether written bytes still need this process.
func (e *end) owing() bool {
	_, r := e.run()
	return e.sendErr == nil && (e.Writer.Owes() || r.confirmed < len(r.bytes))
}

func (e *end) took(n int) { e.log, e.rest = e.log+e.rest[:n], e.rest[n:] }

// send moves up to n bytes to the ring or the kernel. With zero it only begins a send.
func (e *end) send(n int) bool {
	if !e.running() || e.closed || e.sendErr != nil {
		return false
	}
	if e.Writer.State() == OnLink {
		return e.sendOnLink(n)
	}
	began := !e.sending
	if began {
		if e.Writer.State() == Proposed || e.rest == "" && !e.Writer.Owes() {
			return false
		}
		lease := e.w.leases
		if e.w.links[lease].rings[e.side].used {
			lease = 0
		}
		e.prefix, e.payload = e.Writer.Begin(len(e.rest), lease)
		e.sending = true
	}
	switch n = min(n, e.room(), len(e.prefix)+e.payload); {
	case e.dead:
		e.sent(0)
		if e.sendErr = e.takeError(); e.sendErr == nil {
			e.sendErr = errBrokenPipe
		}
		e.note(sendMetReset, errors.Is(e.sendErr, errConnReset))
		e.endWrite()
	case n > 0:
		e.out += (string(e.prefix) + e.rest[:e.payload])[:n]
		e.sent(n)
	default:
		return began
	}
	return true
}

func (e *end) sent(n int) {
	taken := e.Writer.Sent(n, []byte(e.rest[:e.payload]))
	e.must(taken == max(0, n-len(e.prefix)), "Sent counts the program's bytes")
	e.took(taken)
	e.sending, e.prefix, e.payload = false, nil, 0
	if id := e.Writer.Run(); id != 0 {
		e.w.links[id].rings[e.side].used = true
	}
}

func (e *end) sendOnLink(n int) bool {
	l, r := e.run()
	if l.stopped {
		tail := r.bytes[r.confirmed:]
		if e.w.lapse == noResend {
			tail = ""
		}
		e.note(resent, tail != "")
		e.Writer.EndRun(uint64(len(r.bytes)), []byte(tail))
		return true
	}
	n = min(n, len(e.rest), ringSize-len(r.bytes)+r.read)
	r.bytes += e.rest[:n]
	e.took(n)
	return n > 0
}

// endWrite returns from the Write in progress, however far it has come.
func (e *end) endWrite() {
	if e.sending {
		e.sent(0)
	}
	e.writing, e.rest, e.counted = false, "", len(e.log)
	e.linger0 = e.owing() && e.w.lapse != noLinger
}

func (e *end) writeDeadline(int) bool {
	if !e.running() || !e.writing {
		return false
	}
	e.endWrite()
	e.note(markerCut, e.Writer.Owes() && e.w.leases == 0)
	e.note(recordCut, e.Writer.left > 0)
	return true
}

// Reading.

func (e *end) read(n int) bool {
	if !e.usable() || e.want > 0 || e.done {
		return false
	}
	e.want, e.waiting = min(n, 64), false
	return true
}

func (e *end) readDeadline(int) bool {
	if !e.running() || e.want == 0 {
		return false
	}
	e.want, e.waiting = 0, false
	return true
}

// wanted returns how many of the program's bytes the reader may take. A closed end
// takes them to drop them.
func (e *end) wanted() int {
	if e.closing && (e.w.lapse != deafClose || !e.owing()) {
		return 64
	}
	return e.want
}

func (e *end) deliver(p []byte) {
	rest := e.peer.log[min(e.got, len(e.peer.log)):]
	e.must(len(p) <= len(rest) && string(p) == rest[:len(p)], "the bytes read are the bytes written")
	if e.got += len(p); len(p) > 0 {
		e.want = 0
	}
}

// advance takes the reader's steps until it has to wait.
func (e *end) advance() {
	var buf [64]byte
	for steps := 0; !e.waiting && !e.done && !e.closed && (e.wanted() > 0 || e.guard); steps++ {
		if e.must(steps < 1000, "the reader does not spin"); e.w.failure != "" {
			return
		}
		was := e.Reader.State()
		e.step, e.woken = e.Reader.Next(), false
		e.note(lookalike, was == Expecting && e.Reader.State() == Bare && e.Reader.held[0] == e.Reader.hash[0])
		e.note(skipped, e.Reader.skip > 0)
		if e.guard && e.step != ReadSpare && e.step != AwaitMarker && e.step != ReturnToken {
			e.guard = false
			continue
		}
		switch e.step {
		case TakeHeld:
			e.deliver(buf[:e.Reader.Take(buf[:e.wanted()])])
		case ReadDirect:
			e.waiting, e.limit = true, min(e.wanted(), e.Reader.Direct())
		case ReadSpare, AwaitMarker:
			e.waiting, e.spare = true, e.Reader.Spare()
		case ReturnToken:
			e.tell(message{kind: wire.Confirm, token: e.Reader.TakeToken()})
			e.guard = false
			e.note(bothFramed, e.peer.Reader.State() >= Framed)
		case ReadRing:
			e.readRing()
		case EOF:
			e.atEOF()
		case Reset:
			e.atReset()
		}
	}
}

func (e *end) readRing() {
	id := e.Reader.Run()
	if e.must(id <= e.w.leases, "a record names a known lease"); id > e.w.leases {
		return
	}
	l := &e.w.links[id]
	l.stopped = l.stopped || len(e.Reader.held) > 0 || e.Reader.HasEnded()
	switch r := &l.rings[e.peer.side]; {
	case r.read < r.arrived:
		n := min(e.wanted(), r.arrived-r.read)
		e.deliver([]byte(r.bytes[r.read:][:n]))
		r.read += n
		e.note(ringRead, true)
		e.note(returned, id > 1 && e.w.links[id-1].rings[e.peer.side].read > 0)
	case l.stopped:
		e.Reader.EndRun(uint64(r.read))
		e.note(emptyRun, r.read == 0)
	default:
		e.waiting, e.spare = true, e.Reader.Spare()
	}
}

func (e *end) atEOF() {
	e.done, e.want = true, 0
	if !e.closing {
		e.must(e.peer.halfClosed || e.peer.closing, "EOF comes only when the peer has ended")
		e.must(e.got >= e.peer.counted, "EOF comes after every byte")
		e.note(cleanEOF, e.got > 0)
		e.note(eofInRecord, e.Reader.left > 0 || len(e.Reader.held) > 0)
	}
}

func (e *end) atReset() {
	e.done, e.want = true, 0
	switch err := e.Reader.Err(); {
	case errors.Is(err, errConnReset):
	case !errors.Is(err, errMarkerCut):
		e.must(false, fmt.Sprint("a correct peer is believed: ", err))
	case e.peer.exited:
		e.resetFor(exitInMarker)
	case e.orphan && (e.peer.stopped || e.peer.Writer.State() < Framed || e.peer.proposedAt > e.got):
		e.resetFor(sessionLost)
	default:
		e.resetFor("")
	}
	if !e.closing {
		e.must(e.w.cause != "", "a reset has a cause that the contract allows")
		e.note(e.w.cause, true)
	}
}

// receive ends the read from the lifeline that is in progress, with up to n bytes.
func (e *end) receive(n int) bool {
	if !e.running() || !e.waiting || !e.readable() || e.Reader.HasEnded() {
		return false
	}
	var buf [64]byte
	p := e.spare
	if e.step == ReadDirect {
		p = buf[:e.limit]
	}
	e.must(len(p) > 0, "a read has room")
	n, err := e.socket.read(p[:min(n, len(p))])
	switch e.waiting = false; {
	case n == 0:
		if errors.Is(e.sendErr, errConnReset) && e.w.lapse != forgottenReset {
			err = e.sendErr
		}
		e.note(resetInMarker, err != nil && e.step == AwaitMarker)
		e.Reader.Ended(err)
	case e.step == ReadDirect:
		taken := e.Reader.Received(p[:n])
		e.note(expectInRead, taken < n)
		e.deliver(p[:taken])
	default:
		e.Reader.Hold(n)
	}
	return true
}

// wake interrupts the read in progress for news from the session or the ring.
func (e *end) wake(int) bool {
	if !e.running() || !e.waiting {
		return false
	}
	l := &e.w.links[e.Reader.Run()]
	r := &l.rings[e.peer.side]
	news := e.step == AwaitMarker && e.woken || e.step == ReadRing && (l.stopped || r.read < r.arrived)
	e.waiting = !news
	return news
}

// unsettle gives up a part of a marker once its session is lost and the reader has
// waited for as long as a running writer needs to send the rest.
func (e *end) unsettle(int) bool {
	if !e.running() || !e.waiting || e.step != AwaitMarker || !e.orphan || e.woken {
		return false
	}
	coming := e.readable() || e.peer.out != "" || e.peer.running() && e.peer.owing()
	if coming && !e.Reader.HasEnded() && e.w.lapse != hastyUnsettled {
		return false
	}
	e.Reader.Unsettled()
	e.waiting = false
	return true
}

// Ending.

func (e *end) closeWrite(int) bool {
	if !e.usable() || e.writing || e.halfClosed {
		return false
	}
	e.halfClosed = true
	return true
}

func (e *end) close(int) bool {
	if !e.usable() {
		return false
	}
	e.endWrite()
	e.closing, e.halfClosed, e.gotAtClose, e.writtenTo = true, true, e.got, e.peer.writing
	e.want, e.waiting = 0, false
	e.note(closedOwing, e.owing())
	e.note(replyAndClose, e.guard && e.peer.dial == marking && e.out != "")
	return true
}

func (e *end) exit(int) bool {
	if e.exited {
		return false
	}
	if e.exited = true; !e.closing {
		e.closing, e.gotAtClose, e.writtenTo = true, e.got, e.peer.writing
	}
	if !e.closed {
		e.release()
	}
	return true
}

func (e *end) stop(int) bool {
	if !e.running() {
		return false
	}
	e.stopped = true
	e.note(stopInMarker, e.Writer.State() == Armed || e.Reader.State() == Expecting)
	return true
}

func (e *end) resume(int) bool {
	was := e.stopped
	e.stopped = false
	return was
}

// react does what follows at once from any event.
func (e *end) react() {
	if !e.running() || e.closed {
		return
	}
	owing := e.owing()
	if e.writing && e.rest == "" && !owing {
		e.endWrite()
	}
	e.linger0 = e.linger0 && owing
	if e.halfClosed && (!owing || e.w.lapse == earlyFIN) {
		e.shut = true
	}
	if e.mayRelease() {
		e.release()
		return
	}
	if e.advance(); e.mayRelease() {
		e.release()
	}
}

// mayRelease reports whether a closed end can close its socket. Past the bare state,
// bytes can come that are not the program's, and they must not reset unsent output.
func (e *end) mayRelease() bool {
	switch {
	case !e.closing || e.owing():
		return false
	case e.guard:
		return e.w.lapse == noDialGuard
	default:
		return e.Reader.State() == Bare || e.got > e.gotAtClose || e.done || e.peer.gotFIN || e.w.lapse == hastyClose
	}
}
