package differential

import (
	"fmt"
	"math"
	"slices"
)

// model is what can be known of a Linux TCP connection from the calls made on it and
// their results so far. It has no socket and no clock.
type model struct {
	ends [2]end
	// loopback says that both ends share a kernel, which has large buffers for them
	// and delivers a small write before it returns.
	loopback bool
	// device says that bytes may be with the reader's device, and not yet with its processor.
	device bool
	// strict adds two promises that go beyond TCP. A stream that was cut short never
	// ends in EOF, as TCP's does once any call has taken the socket's error. And a
	// copy that fails takes no byte from its file that it does not count.
	strict bool
}

// end is one side, with the stream that it writes.
type end struct {
	reading, writing *call // pending
	readDeadline     deadline
	writeDeadline    deadline

	got    int // bytes that reads have returned
	sent   int // bytes that writes have counted
	writes int
	// uncounted is the size of a write that was pending when the process ended.
	uncounted int

	readShut, writeShut, closed bool
	lingerZero                  bool
	stopped, exited, drained    bool

	sawEOF        bool // a read has met the peer's end of stream
	sawReset      bool // a call has returned ECONNRESET
	broken        bool // a call has shown that no write can succeed
	writeTimedOut bool // the last write ended so
	interrupted   bool // a write has failed after it had begun

	// timing says that timing has had a part in where this end's stream stands.
	timing bool
}

type deadline int

const (
	noDeadline deadline = iota
	expiring            // it passes within milliseconds, or has just passed
	expired
)

// call is a step that has been made.
type call struct {
	step
	id int
	// refusal lists how the call must fail, if that was certain at its start.
	refusal []kind
	// mayTimeOut says that a deadline may have passed while the call was pending.
	mayTimeOut bool
	// backlog is what the peer has yet to read once this write is complete.
	backlog int
	// firstAfterClose marks the write that finds out that the peer has closed.
	firstAfterClose bool
}

// outcome is a kind of result, with a count from least to most.
type outcome struct {
	kind        kind
	least, most int
}

func (o outcome) String() string {
	switch {
	case o.least == o.most:
		return fmt.Sprintf("(%d, %s)", o.least, o.kind)
	case o.most == math.MaxInt:
		return fmt.Sprintf("(%d or more, %s)", o.least, o.kind)
	}
	return fmt.Sprintf("(%d to %d, %s)", o.least, o.most, o.kind)
}

func (o outcome) covers(r result) bool { return r.Kind == o.kind && o.least <= r.N && r.N <= o.most }

func (m *model) pair(s side) (own, peer *end) { return &m.ends[s], &m.ends[s.other()] }

// offered is the most that the end can have written.
func (e *end) offered() int {
	switch {
	case e.writing == nil:
		return e.sent + e.uncounted
	case e.writing.refusal != nil:
		return e.sent
	case e.writing.Op == opWriteOn:
		return e.sent + 1
	}
	return e.sent + e.writing.Arg
}

func (e *end) finished() bool { return e.writeShut || e.closed }

// shut reports whether the kernel answers input with a reset.
func (e *end) shut() bool { return e.closed || e.readShut && e.writeShut }

// wants returns how many bytes complete a read.
func (c *call) wants() int {
	switch c.Op {
	case opRead, opRawRead:
		return min(c.Arg, 1)
	case opReadFull:
		return c.Arg
	}
	return math.MaxInt32
}

// empty reports whether the call has no bytes to move and does not reach the socket.
func (c *call) empty() bool {
	return c.Arg == 0 && slices.Contains([]op{opRead, opReadFull, opWriteBuffers, opCopyReader, opCopyFile}, c.Op)
}

// mayReset reports whether either kernel may have reset the connection. One does at a
// Close with linger 0, and for input that meets a socket which is shut both ways.
func (m *model) mayReset() bool {
	return slices.ContainsFunc(sides, func(s side) bool {
		own, peer := m.pair(s)
		return own.closed && own.lingerZero || own.shut() && peer.offered() > own.got || own.sawReset
	})
}

// room is how much a side can always write before the other reads.
func (m *model) room() int {
	if m.loopback {
		return 2 * miB
	}
	return 32 * kiB
}

// arrived returns how many unread bytes are certainly in the reader's kernel, where
// neither a reset nor CloseRead destroys them.
func (m *model) arrived(reader side) int {
	own, peer := m.pair(reader)
	if !m.loopback || peer.offered() > 16*kiB || peer.writes > 4 || own.readShut && own.writeShut || peer.readShut && peer.writeShut {
		return 0
	}
	return max(0, peer.sent-own.got)
}

// skips returns why a step cannot be made now, or "".
func (m *model) skips(s step) string {
	own, peer := m.pair(s.Side)
	switch {
	case own.exited:
		return "the process has ended"
	case own.stopped && s.Op != opContinue && s.Op != opKill:
		return "the process is stopped"
	case s.Op == opContinue && !own.stopped, s.Op == opResume && !own.drained:
		return "nothing to undo"
	case s.Op.reads() && own.reading != nil, s.Op.writes() && own.writing != nil:
		return "the last one is pending"
	case s.Op == opWriteOn && !peer.closed:
		return "the peer has not closed"
	}
	return ""
}

// begin notes that a call is being made.
func (m *model) begin(c *call) {
	own, peer := m.pair(c.Side)
	switch {
	case own.closed && (c.Op.reads() || c.Op.writes()):
		c.refusal = []kind{kindClosed}
	case c.Op.reads() && own.readDeadline == expired, c.Op.writes() && own.writeDeadline == expired:
		c.refusal = []kind{kindTimeout}
	case c.Op.writes() && (own.writeShut || own.broken):
		c.refusal = []kind{kindPipe}
		if m.mayReset() {
			c.refusal = append(c.refusal, kindReset)
		}
		if own.writeDeadline == expiring {
			c.refusal = append(c.refusal, kindTimeout)
		}
	}
	switch {
	case c.Op.reads():
		c.mayTimeOut = own.readDeadline != noDeadline
		own.reading = c
	case c.Op.writes():
		c.mayTimeOut = own.writeDeadline != noDeadline
		c.backlog = own.sent + c.Arg - peer.got
		c.firstAfterClose = peer.closed && !m.mayReset() && c.Op == opWrite && c.Arg <= 16*kiB
		own.writing = c
		own.writes++
	default:
		own.control(c.step)
	}
}

func (e *end) control(s step) {
	switch s.Op {
	case opStop, opContinue:
		e.stopped = s.Op == opStop
	case opDrain, opResume:
		e.drained = s.Op == opDrain
	case opExit, opKill:
		e.uncounted = e.offered() - e.sent
		e.closed, e.exited, e.stopped = true, true, false
		e.reading, e.writing = nil, nil
	}
	if e.closed {
		return
	}
	switch s.Op {
	case opLinger:
		e.lingerZero = s.Arg == 0
	case opCloseRead:
		e.readShut = true
	case opCloseWrite:
		e.writeShut = true
	case opClose:
		e.closed = true
	}
	if s.Op == opDeadline || s.Op == opReadDeadline {
		e.readDeadline.set(s.Arg, e.reading)
	}
	if s.Op == opDeadline || s.Op == opWriteDeadline {
		e.writeDeadline.set(s.Arg, e.writing)
	}
}

func (d *deadline) set(milliseconds int, pending *call) {
	switch {
	case milliseconds == 0 || milliseconds == distant:
		*d = noDeadline
		return
	case milliseconds < 0:
		*d = expired
	default:
		*d = expiring
	}
	if pending != nil {
		pending.mayTimeOut = true
	}
}

// mustReturn reports whether a pending call returns with no further step. If not, it
// must block if it has no outcomes, and otherwise may do either.
func (m *model) mustReturn(c *call) bool {
	own, peer := m.pair(c.Side)
	switch {
	case own.stopped:
		return false
	case !c.Op.reads() && !c.Op.writes(), c.empty(), c.refusal != nil, c.mayTimeOut, own.closed:
		return true
	case c.Op.reads():
		coming := peer.offered()
		if peer.stopped {
			coming = peer.sent
		}
		return own.readShut || peer.finished() || coming-own.got >= c.wants()
	}
	// The kernel wakes a blocked writer only when much room is free, so a write that
	// did not fit at once is sure to return only when all of it is asked for.
	asked := peer.got
	if peer.reading != nil && !peer.stopped && !peer.readShut {
		asked += peer.reading.wants()
	}
	// A socket that is shut for reading leaves a closed window closed, and so may draw no reset.
	if peer.closed && peer.readShut && own.offered() > 64*kiB {
		return own.writeShut
	}
	return own.writeShut || peer.closed || c.Arg == 0 || c.backlog <= m.room() || asked >= own.offered()
}

// outcomes lists what a pending call may return now. If byReference is set, the
// result is the same on every run and the model leaves it to kernel TCP.
func (m *model) outcomes(c *call) (allowed []outcome, byReference bool) {
	own, peer := m.pair(c.Side)
	allow := func(when bool, k kind, least, most int) {
		if when && max(least, 0) <= most {
			allowed = append(allowed, outcome{k, max(least, 0), most})
		}
	}
	switch {
	case c.empty():
		return nil, true
	case c.refusal != nil:
		for _, k := range c.refusal {
			allow(true, k, 0, 0)
		}
	case c.Op.reads():
		counted, offered := peer.sent-own.got, peer.offered()-own.got
		short := min(offered, c.wants()-1) // the most that comes with an error
		errorTaken := own.broken || own.writing != nil
		aborted := peer.closed && peer.lingerZero && !peer.writeShut
		allow(c.Op == opRead || c.Op == opReadFull || c.Op == opRawRead, kindOK, c.wants(), min(c.Arg, offered))
		allow(peer.finished() && (!aborted || errorTaken), kindEOF, counted, short)
		allow(own.readShut || m.mayReset() && errorTaken && !m.strict, kindEOF, m.arrived(c.Side), short)
		allow(own.readShut && m.device, kindEOF, 0, short)
		allow(m.mayReset() && !own.sawReset, kindReset, m.arrived(c.Side), short)
		allow(c.mayTimeOut, kindTimeout, 0, short)
		allow(own.closed, kindClosed, 0, short)
	case c.Op.writes():
		short := max(0, c.Arg-1)
		if c.Op == opWriteOn {
			short = math.MaxInt
		}
		reset := m.mayReset() && !c.firstAfterClose
		allow(c.Op != opWriteOn, kindOK, c.Arg, c.Arg)
		allow(reset || own.writeShut, kindPipe, 0, short)
		allow(reset, kindReset, 0, short)
		allow(c.mayTimeOut, kindTimeout, 0, short)
		allow(own.closed, kindClosed, 0, short)
	case (c.Op == opCloseRead || c.Op == opCloseWrite) && !own.closed && (m.mayReset() || own.writeShut && peer.finished()):
		// The kernel may be done with the connection.
		allow(true, kindOK, 0, 0)
		allow(true, kindNotConnected, 0, 0)
	default:
		return nil, true
	}
	return slices.Compact(allowed), false
}

// finish notes a call's result. It returns how that contradicts earlier results, or "".
func (m *model) finish(c *call, r result) string {
	own, peer := m.pair(c.Side)
	writer, reader := own, peer
	switch {
	case c.Op.reads():
		writer, reader = peer, own
		own.got += r.N
		if r.Kind == kindEOF && !own.readShut && (m.strict || !m.mayReset()) {
			own.sawEOF = true
		}
		own.reading = nil
	case c.Op.writes():
		own.sent += r.N
		own.writing, own.writeTimedOut = nil, r.Kind == kindTimeout
		own.interrupted = own.interrupted || r.Kind != kindOK && c.refusal == nil
	default:
		return ""
	}
	own.sawReset = own.sawReset || r.Kind == kindReset
	own.broken = own.broken || r.Kind == kindReset || r.Kind == kindPipe
	switch {
	case reader.got > writer.offered():
		return fmt.Sprintf("%d bytes were read, but the writes counted %d", reader.got, writer.sent)
	case reader.sawEOF && reader.got < writer.sent && c.Op.writes() && !m.mayReset():
		return fmt.Sprintf("EOF came after %d bytes, but the writes counted %d", reader.got, writer.sent)
	}
	return ""
}

// writerOf returns the end whose stream a read or a write moves.
func (m *model) writerOf(s step) *end {
	if s.Op.reads() {
		return &m.ends[s.Side.other()]
	}
	return &m.ends[s.Side]
}
