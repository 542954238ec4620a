package ringbuf

import (
	"flag"
	"fmt"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"
)

// TestMain raises rapid's default, since the rarer schedules need more tries.
// The flags -rapid.checks and -rapid.seed still choose others.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.checks", "800"); err != nil {
		panic(err)
	}
	os.Exit(m.Run())
}

func drawEnds(t *rapid.T) (a, b *end) {
	ring := MinSize << rapid.IntRange(0, 4).Draw(t, "ring doublings")
	draw := func(name string) Limits {
		return Limits{
			Ring:     ring,
			Sends:    rapid.OneOf(rapid.IntRange(1, 5), rapid.IntRange(1, 64)).Draw(t, name+" sends"),
			Receives: rapid.OneOf(rapid.IntRange(MinReceives, 9), rapid.IntRange(MinReceives, MaxReceives)).Draw(t, name+" receives"),
		}
	}
	return connect(t, draw("a"), draw("b"))
}

type action string

const (
	write        action = "write"
	read         action = "read"
	transmit     action = "transmit"
	pollSends    action = "poll sends"
	pollReceives action = "poll receives"
	confirm      action = "confirm"
	closeWrite   action = "close write"
)

// step is an action of one end, on Amount bytes, requests or completions.
type step struct {
	Second bool
	Action action
	Amount int
}

func (s step) apply(e *end) {
	if s.Second {
		e = e.peer
	}
	switch s.Action {
	case write:
		e.write(s.Amount)
	case read:
		e.read(s.Amount)
	case transmit:
		e.transmit(s.Amount)
	case pollSends:
		e.pollSends(s.Amount)
	case pollReceives:
		e.pollReceives(s.Amount)
	case confirm:
		e.confirm()
	case closeWrite:
		e.closeWrite()
	}
}

// wander takes the ends through phases, each of which repeats a few steps. What
// a phase leaves out starves, which is how queues and credits run dry.
func wander(t *rapid.T, a *end, extra ...action) {
	actions := append([]action{write, transmit, pollReceives, pollSends, read, write, transmit, confirm}, extra...)
	steps := rapid.SliceOfN(rapid.Custom(func(t *rapid.T) step {
		return step{
			Second: rapid.Bool().Draw(t, "second"),
			Action: rapid.SampledFrom(actions).Draw(t, "action"),
			Amount: rapid.IntRange(1, int(a.limits.Ring)).Draw(t, "amount"),
		}
	}), 1, 16)
	for range rapid.IntRange(1, 10).Draw(t, "phases") {
		phase := steps.Draw(t, "phase")
		for range rapid.IntRange(1, 70).Draw(t, "repeats") {
			for _, s := range phase {
				s.apply(a)
			}
		}
	}
}

// requireSettled lets the fabric run, and requires that this alone brings all
// that was written to the peer, and most of what was read back as credit.
func requireSettled(t require.TestingT, a *end) {
	a.settle()
	for _, e := range []*end{a, a.peer} {
		require.Equal(t, e.published(), e.peer.flow.Arrived(), "what has arrived")
		require.False(t, e.flow.Backlogged())
		if read := e.peer.reader.Consumed(); !e.closed {
			require.Less(t, read-e.flow.Credited(), Pos(e.limits.Ring/4), "credit held back")
			if e.writer.Written()-e.flow.Credited() == Pos(e.limits.Ring) {
				require.Less(t, read-e.flow.Credited(), e.flow.unit(), "credit held back from a blocked writer")
			}
		}
	}
}

// requireStream sends three ringfuls from e in pieces, while the peer writes
// nothing and e reads nothing.
func requireStream(t require.TestingT, e *end, piece int) {
	for left := 3 * int(e.limits.Ring); left > 0; {
		written := e.write(min(piece, left))
		if left -= written; written == 0 {
			e.settle()
			e.peer.read(math.MaxInt)
			e.settle()
			require.Greater(t, e.flow.Credited(), e.writer.Credited(), "the writer is blocked for good")
		}
	}
}

func requireFinish(t require.TestingT, e *end) {
	e.closeWrite()
	requireSettled(t, e)
	e.peer.read(math.MaxInt)
	require.Equal(t, EndAt(e.peer.reader.Consumed()), e.published())
	e.confirm()
	e.settle()
	data, all := e.flow.Delivered()
	require.True(t, data && all, "Delivered is %v, %v", data, all)
}

func TestAnyScheduleDeliversEveryByteInOrder(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := drawEnds(t)
		wander(t, a)
		requireSettled(t, a)
		wander(t, a, closeWrite)
		requireFinish(t, a)
		requireFinish(t, b)
	})
}

func TestStoppedReaderHoldsUpOnlyItsOwnDirection(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := drawEnds(t)
		wander(t, a)
		b.write(math.MaxInt)
		requireStream(t, a, rapid.IntRange(1, 100).Draw(t, "piece"))
		requireFinish(t, a)
		requireFinish(t, b)
	})
}

func TestHalfClosedEndGoesOnReceiving(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := drawEnds(t)
		wander(t, a)
		a.closeWrite()
		wander(t, a)
		requireStream(t, b, rapid.IntRange(1, 100).Draw(t, "piece"))
		requireFinish(t, b)
		requireFinish(t, a)
	})
}

// A peer whose process is stopped polls nothing and posts no receives.
func TestFinishingNeedsOnlyThePeersDevice(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		a, b := drawEnds(t)
		wander(t, a)
		for range rapid.IntRange(0, 80).Draw(t, "last writes") {
			a.write(1)
			a.transmit(1)
			a.pollSends(1)
		}
		a.closeWrite()
		for a.transmit(1)+a.pollSends(1) > 0 {
			a.pump()
		}
		data, _ := a.flow.Delivered()
		require.True(t, data)
		b.pollReceives(math.MaxInt)
		b.read(math.MaxInt)
		require.Equal(t, a.published(), b.reader.Arrived())
	})
}

// A link that has failed still takes completions, but posts nothing more.
func TestUnannouncedBytesAreNotDelivered(t *testing.T) {
	limits := Limits{Ring: MinSize, Sends: 1, Receives: MinReceives}
	a, _ := connect(t, limits, limits)
	for range MinReceives {
		a.write(1)
		a.transmit(1)
		a.pollSends(1)
	}
	a.closeWrite()
	require.False(t, a.unsent[0].Notify)
	a.flow.Completed(a.unsent[0].Seq)
	data, _ := a.flow.Delivered()
	assert.False(t, data)
}

// Both ends have one receive of the other left, and only ring credit to return.
func TestEndsThatAreBothShortOfReceivesRecover(t *testing.T) {
	limits := Limits{Ring: 1024, Sends: 64, Receives: 8}
	a, b := connect(t, limits, limits)
	for _, e := range []*end{a, b} {
		e.write(512)
		for range limits.Receives {
			e.write(1)
		}
		e.transmit(math.MaxInt)
	}
	for _, e := range []*end{a, b} {
		e.pollReceives(1)
		e.read(512)
	}
	requireSettled(t, a)
}

// pingPong bounces a message so many times, with time for credit to go between
// any two steps.
func pingPong(a *end, size, rounds int) {
	for range rounds {
		for _, e := range []*end{a, a.peer} {
			before := e.posted
			wraps := e.writer.Written()%Pos(e.limits.Ring)+Pos(size) > Pos(e.limits.Ring)
			e.must(e.write(size) == size, "there is room for the message")
			e.must(e.posted == before+1 || wraps, "the message is posted at once, as one request")
			e.settle()
			e.must(e.peer.read(size) == size, "the message has arrived")
			e.settle()
		}
	}
}

func TestPingPongTakesOneRequestPerMessage(t *testing.T) {
	const ring, rounds = 4096, 200
	for receives := MinReceives; receives <= MaxReceives; receives++ {
		for _, size := range []int{1, 64, 100, 512} {
			limits := Limits{Ring: ring, Sends: receives - MinReceives + 1, Receives: receives}
			a, b := connect(t, limits, limits)
			pingPong(a, size, rounds)
			wraps := 0 // a message that wraps takes two
			if ring%size != 0 {
				wraps = rounds * size / ring
			}
			for _, e := range []*end{a, b} {
				require.Equal(t, rounds+wraps, e.posted, "%+v, size %d", limits, size)
				require.Zero(t, e.creditMessages, "%+v, size %d", limits, size)
			}
		}
	}
}

func TestSequenceNumbersWrap(t *testing.T) {
	limits := Limits{Ring: MinSize, Sends: 7, Receives: 12}
	a, b := connect(t, limits, limits)
	pingPong(a, 2, math.MaxUint16+100)
	requireFinish(t, a)
	requireFinish(t, b)
}

func TestBurstOfSmallWritesIsMerged(t *testing.T) {
	limits := Limits{Ring: 64 << 10, Sends: 64, Receives: 60}
	a, b := connect(t, limits, limits)
	for range 1000 {
		require.Equal(t, 12, a.write(12))
	}
	requireSettled(t, a)
	assert.LessOrEqual(t, a.posted, burstLength+2)
	assert.Equal(t, 12000, b.read(math.MaxInt))
}

func TestLongWritesAreCut(t *testing.T) {
	limits := Limits{Ring: 4 * maxMessage, Sends: 8, Receives: 8}
	a, b := connect(t, limits, limits)
	require.Equal(t, 4*maxMessage, a.write(math.MaxInt))
	assert.Equal(t, 4, a.posted)
	requireFinish(t, a)
	requireFinish(t, b)
}

func TestEndMarkerHoldsPositionsPastItsBits(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		edge := Pos(rapid.Uint64Range(1, 1<<20).Draw(t, "multiple of 2³¹")) << 31
		from := edge - Pos(rapid.Uint64Range(0, uint64(MaxSize)).Draw(t, "before it"))
		final := from + Pos(rapid.Uint64Range(0, uint64(MaxSize)).Draw(t, "unannounced"))
		require.True(t, endImmediate(final).isEnd())
		require.Equal(t, final, endImmediate(final).final(from))
	})
}

func TestNewFlowChecksThePeersReceives(t *testing.T) {
	for _, receives := range []int{math.MinInt, -1, 0, MinReceives - 1, MaxReceives + 1, math.MaxInt} {
		t.Run(fmt.Sprint(receives), func(t *testing.T) {
			_, err := NewFlow(Limits{Ring: MinSize, Sends: 1, Receives: MinReceives, PeerReceives: receives})
			assert.ErrorIs(t, err, ErrProtocol)
		})
	}
}
