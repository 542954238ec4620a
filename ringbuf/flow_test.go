package ringbuf

import (
	"flag"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

var schedules = flag.Int("schedules", 200, "how many seeded schedules each test runs")

// seeded names the seed in a failure.
type seeded struct {
	*testing.T
	seed uint64
}

func (s seeded) Errorf(format string, args ...any) {
	s.T.Errorf("seed %d: %s", s.seed, fmt.Sprintf(format, args...))
}

// check runs a test on ends with many limits, half of them tiny, which have wandered.
func check(t *testing.T, test func(t require.TestingT, r *rand.Rand, a, b *end)) {
	t.Parallel()
	withTail := 0
	for seed := range uint64(*schedules) {
		r := rand.New(rand.NewPCG(seed, 0))
		ring := MinSize << r.IntN(5)
		draw := func() Limits {
			return Limits{
				Ring:     ring,
				Sends:    1 + r.IntN([]int{5, MaxSends}[r.IntN(2)]),
				Receives: MinReceives + r.IntN([]int{4, MaxReceives - MinReceives + 1}[r.IntN(2)]),
			}
		}
		a, b := connect(seeded{t, seed}, draw(), draw())
		wander(r, a)
		test(a.t, r, a, b)
		withTail += min(1, a.tailWrites)
	}
	assert.Greater(t, withTail, *schedules/20, "schedules in which receives run out")
}

// actions are what an end can do, to an amount of bytes, requests or completions. The
// common ones stand twice.
var actions = []func(e *end, amount int){
	func(e *end, n int) { e.write(n) },
	func(e *end, n int) { e.write(n) },
	func(e *end, n int) { e.transmit(n) },
	func(e *end, n int) { e.transmit(n) },
	func(e *end, n int) { e.read(n) },
	func(e *end, n int) { e.pollSends(n) },
	func(e *end, n int) { e.pollReceives(n) },
	func(e *end, _ int) { e.lookAtTail() },
	func(e *end, _ int) { e.probe() },
	func(e *end, _ int) { e.nextStream() },
}

// wander takes the ends through phases, each of which repeats a few steps. What
// a phase leaves out starves, which is how queues and credits run dry.
func wander(r *rand.Rand, a *end) {
	for range 1 + r.IntN(10) {
		phase := make([]func(), 1+r.IntN(16))
		for i := range phase {
			e, action := []*end{a, a.peer}[r.IntN(2)], actions[r.IntN(len(actions))]
			amount := 1 + r.IntN([]int{3, int(a.limits.Ring)}[r.IntN(2)])
			phase[i] = func() { action(e, amount) }
		}
		for range 1 + r.IntN(70) {
			for _, step := range phase {
				step()
			}
		}
	}
}

// requireSettled lets the fabric run, and requires that this alone announces and
// confirms all that was written, and brings most of what was read back as credit.
func requireSettled(t require.TestingT, a *end) {
	a.settle()
	for _, e := range []*end{a, a.peer} {
		written, read := e.writer.Written(), e.peer.reader.Consumed()
		require.Equal(t, written, e.announced, "what a reader that sleeps is woken for")
		require.Equal(t, written, e.peer.flow.Arrived(), "what has arrived")
		require.Equal(t, written, e.flow.Confirmed(), "what is confirmed")
		require.False(t, e.flow.Backlogged())
		require.Less(t, read-e.flow.Credited(), Pos(e.limits.Ring/4), "credit held back")
		if written-e.flow.Credited() == Pos(e.limits.Ring) {
			require.Less(t, read-e.flow.Credited(), e.flow.unit(), "credit held back from a blocked writer")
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
	requireSettled(t, e)
	e.peer.read(math.MaxInt)
	require.Equal(t, e.writer.Written(), e.peer.reader.Consumed())
}

// runAlone lets e work with nothing of the peer but its device.
func runAlone(e *end) {
	for moved := 1; moved > 0; {
		moved = e.transmit(1) + e.pollSends(1)
	}
}

func TestAnyScheduleDeliversEveryByteInOrder(t *testing.T) {
	check(t, func(t require.TestingT, r *rand.Rand, a, b *end) {
		requireSettled(t, a)
		wander(r, a)
		requireFinish(t, a)
		requireFinish(t, b)
	})
}

func TestStoppedReaderHoldsUpOnlyItsOwnDirection(t *testing.T) {
	check(t, func(t require.TestingT, r *rand.Rand, a, b *end) {
		b.write(math.MaxInt)
		requireStream(t, a, 1+r.IntN(100))
		requireFinish(t, a)
		requireFinish(t, b)
	})
}

func TestNextStreamGetsTheRoomOfBytesThatNobodyRead(t *testing.T) {
	check(t, func(t require.TestingT, r *rand.Rand, a, b *end) {
		a.write(math.MaxInt)
		b.nextStream()
		requireSettled(t, a)
		require.Zero(t, b.read(math.MaxInt))
		require.Greater(t, a.write(math.MaxInt), int(a.limits.Ring/4*3))
		requireStream(t, a, 1+r.IntN(100))
		requireFinish(t, a)
	})
}

// A peer whose process is stopped polls nothing and posts no receives. When it goes on,
// the writer may be gone.
func TestConfirmationNeedsOnlyThePeersDevice(t *testing.T) {
	check(t, func(t require.TestingT, r *rand.Rand, a, b *end) {
		for range 1 + r.IntN(80) {
			a.write(1)
			runAlone(a)
			a.must(a.flow.Confirmed() == a.writer.Written(), "all that is published is confirmed")
		}
		b.pollReceives(math.MaxInt)
		b.lookAtTail()
		b.read(math.MaxInt)
		require.Equal(t, a.writer.Written(), b.reader.Consumed())
	})
}

func TestProbeBringsACompletionThatCoversEverything(t *testing.T) {
	check(t, func(t require.TestingT, _ *rand.Rand, a, _ *end) {
		for range 2 { // the second is on an idle link
			retired, posted := a.retired, a.posted
			a.probe()
			runAlone(a)
			require.Greater(t, a.retired, retired)
			require.GreaterOrEqual(t, a.retired, posted)
		}
	})
}

func TestCededSendsAreNotUsed(t *testing.T) {
	check(t, func(t require.TestingT, r *rand.Rand, a, _ *end) {
		n := 1 + r.IntN(4)
		if a.flow.CedeSends(n) {
			a.limits.Sends -= n
		}
		wander(r, a)
		requireFinish(t, a)
	})
}

// A link that has failed still takes completions, but posts nothing more.
func TestBytesWithoutTheirPositionAreNotConfirmed(t *testing.T) {
	limits := Limits{Ring: MinSize, Sends: 1, Receives: MinReceives}
	a, _ := connect(t, limits, limits)
	for range MinReceives - 1 {
		a.write(1)
		runAlone(a)
	}
	a.write(1)
	require.False(t, a.unsent[0].Notify)
	a.flow.Completed(a.unsent[0].Seq)
	assert.Equal(t, a.writer.Written()-1, a.flow.Confirmed())
}

func TestDeepSendQueueConfirmsNothingEarly(t *testing.T) {
	limits := Limits{Ring: 1024, Sends: 4 * MaxSends, Receives: MinReceives}
	a, _ := connect(t, limits, limits)
	for range 2 * MaxSends {
		a.write(1)
	}
	runAlone(a)
	requireFinish(t, a)
}

// A stream that reads no more returns credit ahead, and the next one starts behind that.
func TestCreditThatGoesBackIsNotReturnedTwice(t *testing.T) {
	limits := Limits{Ring: MinSize, Sends: 4, Receives: MinReceives}
	a, b := connect(t, limits, limits)
	a.write(40)
	b.flow.ReturnCredit(math.MaxUint64)
	a.settle()
	require.Equal(t, Pos(40), a.flow.Credited())
	b.flow.ReturnCredit(10)
	b.write(1)
	a.settle()
	assert.Equal(t, Pos(40), a.flow.Credited())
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

func TestLongWritesAreCut(t *testing.T) {
	limits := Limits{Ring: 4 * maxMessage, Sends: 8, Receives: 8}
	a, b := connect(t, limits, limits)
	require.Equal(t, 4*maxMessage, a.write(math.MaxInt))
	assert.Equal(t, 4, a.posted)
	requireFinish(t, a)
	requireFinish(t, b)
}

func TestLongTailIsAnnouncedInPieces(t *testing.T) {
	limits := Limits{Ring: 8 * maxMessage, Sends: 8, Receives: MinReceives}
	a, _ := connect(t, limits, limits)
	for range MinReceives {
		a.write(1)
	}
	a.write(math.MaxInt)
	runAlone(a)
	require.Equal(t, Pos(limits.Ring), a.flow.Confirmed())
	requireFinish(t, a)
}

func TestNewFlowChecksThePeersReceives(t *testing.T) {
	for _, receives := range []int{math.MinInt, -1, 0, MinReceives - 1, MaxReceives + 1, math.MaxInt} {
		t.Run(fmt.Sprint(receives), func(t *testing.T) {
			_, err := NewFlow(Limits{Ring: MinSize, Sends: 1, Receives: MinReceives, PeerReceives: receives})
			assert.ErrorIs(t, err, ErrProtocol)
		})
	}
}
