package path

import (
	"flag"
	"fmt"
	"hash/maphash"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/wire"
)

var (
	schedules = flag.Int("schedules", 10_000, "how many seeded schedules to run")
	depth     = flag.Int("depth", 3, "how many events every interleaving has")
)

// event is something that can happen at an end. do reports whether it can happen now,
// and changes nothing if not.
type event struct {
	name    string
	do      func(e *end, amount int) bool
	weight  int   // in seeded schedules
	amounts []int // in interleavings; all if there are none
}

var (
	hear     = &event{"hear", (*end).hear, 30, nil}
	send     = &event{"send", (*end).send, 60, []int{0, 1, wire.MarkerSize + 1, all}}
	transmit = &event{"transmit", (*end).transmit, 60, []int{1, all}}
	receive  = &event{"receive", (*end).receive, 60, []int{1, all}}
	wake     = &event{"wake", (*end).wake, 20, nil}
	arrive   = &event{"arrive", (*end).arrive, 30, []int{1, all}}
	confirm  = &event{"confirm", (*end).confirm, 15, []int{1, all}}
	withdraw = &event{"withdraw", (*end).withdraw, 15, nil}
	unsettle = &event{"unsettle", (*end).unsettle, 10, nil}
	giveUp   = &event{"give up", (*end).giveUp, 5, nil}

	write         = &event{"write", (*end).write, 15, []int{2}}
	mimic         = &event{"mimic", (*end).mimic, 15, []int{1}}
	forge         = &event{"forge", (*end).forge, 2, nil}
	read          = &event{"read", (*end).read, 40, nil}
	propose       = &event{"propose", (*end).propose, 15, nil}
	lease         = &event{"lease", (*end).lease, 3, nil}
	leave         = &event{"leave", (*end).leave, 2, nil}
	cut           = &event{"cut", (*end).cut, 2, nil}
	writeDeadline = &event{"write deadline", (*end).writeDeadline, 6, nil}
	readDeadline  = &event{"read deadline", (*end).readDeadline, 3, nil}
	dialTimeout   = &event{"dial timeout", (*end).dialTimeout, 2, nil}
	loseSession   = &event{"lose session", (*end).loseSession, 1, nil}
	rejoin        = &event{"rejoin", (*end).rejoin, 5, nil}
	closeWrite    = &event{"close write", (*end).closeWrite, 1, nil}
	closeConn     = &event{"close", (*end).close, 2, nil}
	exit          = &event{"exit", (*end).exit, 1, nil}
	stop          = &event{"stop", (*end).stop, 1, nil}
	resume        = &event{"resume", (*end).resume, 6, nil}

	// inevitable events need no program and no failure.
	inevitable = []*event{hear, send, transmit, receive, wake, arrive, confirm, withdraw, unsettle, giveUp}
	events     = append([]*event{
		write, mimic, forge, read, propose, lease, leave, cut, writeDeadline, readDeadline,
		dialTimeout, loseSession, rejoin, closeWrite, closeConn, exit, stop, resume,
	}, inevitable...)
)

const dialer, acceptor = 0, 1

type move struct {
	side   int
	event  *event
	amount int
}

func (m move) String() string {
	name := [...]string{"dialer", "acceptor"}[m.side] + " " + m.event.name
	if m.amount == all {
		return name + ";"
	}
	return fmt.Sprintf("%s %d;", name, m.amount)
}

func by(side int, events ...*event) (moves []move) {
	for _, e := range events {
		moves = append(moves, move{side, e, all})
	}
	return moves
}

func (w *world) apply(m move) bool {
	if w.failure != "" || !m.event.do(&w.ends[m.side], m.amount) {
		return false
	}
	w.ends[m.side].react()
	w.ends[1-m.side].react()
	return true
}

// settle runs until nothing is left to happen, with both programs reading or neither.
func (w *world) settle(reading bool) {
	for rounds, moved := 0, true; moved; rounds++ {
		w.ends[0].must(rounds < 1000, "the ends fall silent")
		moved = false
		for side := range w.ends {
			moved = reading && w.apply(move{side, read, all}) || moved
			for _, e := range inevitable {
				moved = w.apply(move{side, e, all}) || moved
			}
		}
	}
}

// finish requires that no call waits for ever, and that both streams come to an end.
func (w *world) finish() {
	both := func(e *event) {
		w.apply(move{dialer, e, all})
		w.apply(move{acceptor, e, all})
		w.settle(true)
	}
	both(resume)
	for side := range w.ends {
		e := &w.ends[side]
		e.must(e.exited || e.dial == dialed, "Dial returns")
		e.must(e.exited || !e.writing, "Write returns")
		e.must(e.closing || e.done || e.got == len(e.peer.log), "what is written can be read with no more behind it")
		e.must(!e.closing || e.closed, "a closed end lets go of its socket")
	}
	both(closeWrite)
	for side := range w.ends {
		e := &w.ends[side]
		e.must(e.closing || e.done, "Read comes to an end")
	}
}

// start is a state from which schedules and interleavings set out.
type start struct {
	name  string
	moves []move
}

var starts = func() []start {
	answered := slices.Concat(by(acceptor, hear), by(dialer, hear))
	bare := slices.Concat(by(dialer, dialTimeout), answered, by(acceptor, hear))
	expecting := slices.Concat(bare, by(dialer, propose), by(acceptor, read, hear))
	armed := slices.Concat(expecting, by(dialer, hear), []move{{dialer, write, 2}})
	leased := slices.Concat(answered, by(dialer, send, transmit), by(acceptor, receive), by(dialer, hear, lease))
	onLink := slices.Concat(leased, []move{{dialer, write, 3}}, by(dialer, send, transmit, send), by(acceptor, read, receive))
	duplex := slices.Concat(onLink, by(acceptor, propose), by(dialer, hear),
		by(acceptor, hear), []move{{acceptor, write, 3}}, by(acceptor, send, transmit, send), by(dialer, read, receive))
	return []start{
		{"calling", nil},
		{"marking in Dial", slices.Concat(answered, by(acceptor, write, send))},
		{"bare", bare},
		{"both proposing", slices.Concat(bare, by(dialer, propose, read), by(acceptor, propose, read))},
		{"lookalike", slices.Concat(expecting, []move{{dialer, mimic, 2}}, by(dialer, withdraw, send))},
		{"armed", armed},
		{"within the marker", slices.Concat(armed, []move{{dialer, send, 5}}, by(dialer, transmit), by(acceptor, receive))},
		{"leased", leased},
		{"on a link", onLink},
		{"unconfirmed", slices.Concat(onLink, by(dialer, arrive), by(acceptor, wake, write, send))},
		{"duplex", duplex},
	}
}()

const roomy = 64 // a socket buffer that every start fits

func (s start) world(bufferSize int, l lapse) *world {
	w := newWorld(roomy, l)
	for _, m := range s.moves {
		if !w.apply(m) {
			w.ends[m.side].must(false, "the start can "+m.event.name)
		}
	}
	for side := range w.ends {
		e := &w.ends[side]
		e.size = max(bufferSize, len(e.in), len(e.out))
	}
	return w
}

// runSchedule runs the schedule that seed stands for, and describes its failure.
func runSchedule(seed uint64, l lapse, reached map[situation]bool) string {
	r := rand.New(rand.NewPCG(seed, 0))
	from, size := starts[r.IntN(len(starts))], []int{3, 20, roomy, 200}[r.IntN(4)]
	w := from.world(size, l)
	w.reached = reached

	// Each schedule starves some events and favours others, which fills buffers and
	// keeps messages on their way.
	urn := make([]uint8, 0, 4096)
	for i, e := range events {
		for side := range w.ends {
			for range e.weight * []int{0, 1, 1, 1, 1, 3}[r.IntN(6)] {
				urn = append(urn, uint8(2*i+side))
			}
		}
	}
	moves := make([]move, 0, 128)
	for range 20 + r.IntN(400) {
		drawn := int(urn[r.IntN(len(urn))])
		m := move{drawn % 2, events[drawn/2], []int{1, 1 + r.IntN(16), 1 + r.IntN(50), all}[r.IntN(4)]}
		if m.event == send && r.IntN(8) == 0 {
			m.amount = 0
		}
		if w.apply(m) {
			moves = append(moves, m)
		}
	}
	// Two closed ends must finish with no program's help.
	if w.ends[dialer].closing && w.ends[acceptor].closing {
		w.settle(false)
	}
	if w.finish(); w.failure == "" {
		return ""
	}
	return fmt.Sprintf("%s\nseed %d, buffers of %d, from %q: %v", w.failure, seed, size, from.name, moves)
}

func TestSeededSchedulesEndWithTheExactBytesOrAnAllowedReset(t *testing.T) {
	t.Parallel()
	counts, reached := map[situation]int{}, map[situation]bool{}
	for seed := range uint64(*schedules) {
		clear(reached)
		if failure := runSchedule(seed, noLapse, reached); failure != "" {
			t.Fatal(failure)
		}
		for s := range reached {
			counts[s]++
		}
	}
	for _, s := range situations {
		t.Logf("%6d %s", counts[s], s)
		assert.NotZero(t, counts[s], "no schedule reached: %s", s)
	}
}

func TestEachRuleIsNeeded(t *testing.T) {
	t.Parallel()
	for l, broken := range map[lapse]string{
		noLinger:         "EOF comes after every byte",
		earlyFIN:         "EOF comes after every byte",
		noResend:         "EOF comes after every byte",
		silentWithdrawal: "what is written can be read",
		noDialGuard:      "Dial returns",
		hastyClose:       "a reset has a cause",
		hastyUnsettled:   "a reset has a cause",
		forgottenReset:   "EOF comes",
		deafClose:        "a closed end lets go",
	} {
		t.Run(string(l), func(t *testing.T) {
			for seed := range uint64(100_000) {
				if failure := runSchedule(seed, l, nil); strings.Contains(failure, broken) {
					t.Log(failure)
					return
				}
			}
			t.Errorf("no schedule broke the rule: %s", broken)
		})
	}
}

// fingerprint is the same for worlds that have the same future.
func (w *world) fingerprint(seed maphash.Seed) uint64 {
	var h maphash.Hash
	h.SetSeed(seed)
	maphash.WriteComparable(&h, w.shared)
	for side := range w.ends {
		e := &w.ends[side]
		wr, rd := &e.Writer, &e.Reader
		maphash.WriteComparable(&h, e.process)
		maphash.WriteComparable(&h, [...]any{
			len(e.inbox), wr.state, wr.offset, wr.proposal, wr.marker, string(wr.owed), wr.due, wr.left, wr.run, wr.record, wr.added,
			rd.state, rd.offset, string(rd.held), rd.markerAt, rd.hash, rd.found, rd.skip, rd.left, rd.run, rd.ended, rd.err,
		})
		for _, m := range e.inbox {
			maphash.WriteComparable(&h, m)
		}
	}
	return h.Sum64()
}

func TestEveryInterleavingEndsWithTheExactBytesOrAnAllowedReset(t *testing.T) {
	t.Parallel()
	var choices []move
	for _, e := range events {
		amounts := e.amounts
		if amounts == nil {
			amounts = []int{all}
		}
		for _, amount := range amounts {
			choices = append(choices, move{dialer, e, amount}, move{acceptor, e, amount})
		}
	}
	for _, from := range starts {
		t.Run(from.name, func(t *testing.T) {
			t.Parallel()
			states := interleave(t, from, choices)
			t.Logf("%d states", states)
			require.Greater(t, states, len(choices))
		})
	}
}

// interleave finishes every state within depth moves of a start, and counts them. It
// goes breadth first, so a failure comes with the fewest moves.
func interleave(t *testing.T, from start, choices []move) int {
	replay := func(moves []move) *world {
		w := from.world(roomy, noLapse)
		for _, m := range moves {
			w.apply(m)
		}
		return w
	}
	seed, seen, level := maphash.MakeSeed(), map[uint64]bool{}, [][]move{nil}
	for range *depth {
		var next [][]move
		for _, moves := range level {
			w := replay(moves)
			for _, m := range choices {
				if !w.apply(m) {
					continue
				}
				longer := append(slices.Clip(moves), m)
				if state := w.fingerprint(seed); !seen[state] {
					seen[state], next = true, append(next, longer)
					w.finish()
				}
				if w.failure != "" {
					t.Fatalf("%s\nafter %v", w.failure, longer)
				}
				w = replay(moves)
			}
			require.Empty(t, w.failure)
		}
		level = next
	}
	return len(seen)
}
