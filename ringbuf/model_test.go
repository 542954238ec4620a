package ringbuf

import (
	"math/rand/v2"
	"slices"

	"github.com/stretchr/testify/require"
)

// end is one side of a stream over a model queue pair. Nothing happens by
// itself: a test chooses when a request arrives and when each queue is polled.
// Every step checks the rules of the queues and of the stream.
type end struct {
	t      require.TestingT
	peer   *end
	limits Limits
	flow   *Flow

	writer       Writer
	reader       Reader
	mirror, ring []byte
	source, sink *rand.PCG // the bytes to write, and those to expect
	closed       bool

	unsent     []Request
	sent       []Seq // completions of signalled requests, not yet polled
	posted     int
	retired    int // requests up to the last polled completion
	retiredSeq Seq
	receives   int         // posted, and not claimed by a request of the peer
	immediates []Immediate // completions of receives, not yet polled
	announced  Mark        // what the peer would learn from all that has reached it

	creditMessages int
}

// connect returns two ends. Each takes PeerReceives from the other.
func connect(t require.TestingT, a, b Limits) (*end, *end) {
	a.PeerReceives, b.PeerReceives = b.Receives, a.Receives
	x, y := newEnd(t, a, 1, 2), newEnd(t, b, 2, 1)
	x.peer, y.peer = y, x
	return x, y
}

func newEnd(t require.TestingT, l Limits, writes, reads uint64) *end {
	flow, err := NewFlow(l)
	require.NoError(t, err)
	return &end{
		t: t, limits: l, flow: flow, receives: l.Receives,
		writer: NewWriter(l.Ring), reader: NewReader(l.Ring),
		mirror: make([]byte, l.Ring), ring: make([]byte, l.Ring),
		source: rand.NewPCG(writes, 0), sink: rand.NewPCG(reads, 0),
	}
}

// must is require.True without its cost, which would dominate these tests.
func (e *end) must(ok bool, rule string) {
	if !ok {
		require.Failf(e.t, rule, "flow: %+v\npeer: %+v", *e.flow, *e.peer.flow)
	}
}

func (e *end) mustAccept(err error) {
	if err != nil {
		e.must(false, "a correct peer is believed: "+err.Error())
	}
}

// write writes up to n bytes and returns how many fitted.
func (e *end) write(n int) (written int) {
	e.mustAccept(e.writer.Credit(e.flow.Credited()))
	for !e.closed && written < n && e.writer.Space().Length > 0 {
		space := e.writer.Space().In(e.mirror)
		space = space[:min(len(space), n-written)]
		for i := range space {
			space[i] = byte(e.source.Uint64())
		}
		e.writer.Advance(len(space))
		written += len(space)
	}
	e.publish()
	return written
}

func (e *end) closeWrite() {
	e.closed = true
	e.publish()
}

func (e *end) published() Mark {
	if e.closed {
		return EndAt(e.writer.Written())
	}
	return At(e.writer.Written())
}

func (e *end) publish() {
	e.flow.Publish(e.published())
	e.pump()
}

// read reads up to n bytes and returns how many there were.
func (e *end) read(n int) (read int) {
	e.mustAccept(e.reader.Arrive(e.flow.Arrived()))
	for read < n && e.reader.Data().Length > 0 {
		data := e.reader.Data().In(e.ring)
		data = data[:min(len(data), n-read)]
		for _, b := range data {
			e.must(b == byte(e.sink.Uint64()), "bytes are read as they were written")
		}
		e.reader.Advance(len(data))
		read += len(data)
	}
	e.flow.Release(e.reader.Consumed())
	e.pump()
	return read
}

func (e *end) confirm() {
	e.flow.Confirm()
	e.pump()
}

// pump posts what the flow asks for. A request claims the peer's receive at
// once, since it could arrive at once.
func (e *end) pump() {
	e.receives += e.flow.Repost()
	e.must(e.receives+len(e.immediates) <= e.limits.Receives, "the receive queue is not overrun")
	for r, ok := e.flow.Next(); ok; r, ok = e.flow.Next() {
		e.posted++
		e.must(e.posted-e.retired <= e.limits.Sends, "the send queue is not overrun")
		if r.Notify {
			e.must(e.peer.receives > 0, "the receiver is ready")
			e.peer.receives--
			if r.Span.Length == 0 && !r.Immediate.isEnd() {
				e.creditMessages++
			}
		}
		e.unsent = append(e.unsent, r)
	}

	data, all := e.flow.Delivered()
	e.must(!data || e.announced.Pos() == e.writer.Written(), "delivered data needs nothing more from this end")
	e.must(!all || e.announced.Ended(), "a delivered end marker has reached the peer")
	e.must(e.flow.InFlight() == e.posted-e.retired, "InFlight is what the send queue holds")
	e.must(e.flow.Backlogged() || e.flow.sent == e.published(), "what waits to be sent is a backlog")
}

// transmit delivers up to n requests. It reads the mirror only now.
func (e *end) transmit(n int) int {
	n = min(n, len(e.unsent))
	for _, r := range e.unsent[:n] {
		copy(r.Span.In(e.peer.ring), r.Span.In(e.mirror))
		if r.Notify {
			e.peer.immediates = append(e.peer.immediates, r.Immediate)
			if e.announced += At(Pos(r.Span.Length)); r.Immediate.isEnd() {
				e.announced = e.published()
			}
		}
		if r.Signal {
			e.sent = append(e.sent, r.Seq)
		}
	}
	e.unsent = slices.Delete(e.unsent, 0, n)
	return n
}

// pollSends handles up to n completions of the send queue as one batch.
func (e *end) pollSends(n int) int {
	n = min(n, len(e.sent))
	for _, seq := range e.sent[:n] {
		e.retired += int(seq - e.retiredSeq)
		e.retiredSeq = seq
		e.flow.Completed(seq)
	}
	if e.sent = slices.Delete(e.sent, 0, n); n > 0 {
		e.pump()
	}
	return n
}

// pollReceives handles up to n completions of the receive queue as one batch.
func (e *end) pollReceives(n int) int {
	n = min(n, len(e.immediates))
	for _, imm := range e.immediates[:n] {
		e.mustAccept(e.flow.Received(imm))
	}
	if e.immediates = slices.Delete(e.immediates, 0, n); n > 0 {
		e.pump()
	}
	return n
}

// settle lets the fabric run, without either application, until all is quiet.
func (e *end) settle() {
	const plenty = 1000
	for rounds, moved := 0, 1; moved > 0; rounds++ {
		e.must(rounds < plenty, "the ends fall silent")
		moved = 0
		for _, side := range []*end{e, e.peer} {
			moved += side.transmit(plenty) + side.pollReceives(plenty) + side.pollSends(plenty)
		}
	}
}
