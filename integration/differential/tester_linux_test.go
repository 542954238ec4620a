package differential

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// network says what the two ends run on.
type network struct {
	stacks     [2]stack
	transport  rdmanet.Transport // what both ends must begin on, or else may come to
	oneProcess bool
	simulated  bool
	wrap       func(rdmanet.Conn) rdmanet.Conn // plants a fault; it needs oneProcess
}

var plain = stack{Transport: rdmanet.TCP, Plain: true}

func kernelTCP(oneProcess bool) network {
	return network{stacks: [2]stack{plain, plain}, transport: rdmanet.TCP, oneProcess: oneProcess}
}

func accelerated(t rdmanet.Transport) network {
	return network{stacks: [2]stack{{Transport: t}, {Transport: t}}, transport: t}
}

// inBackground begins on TCP. Each program first makes the connection almost busy, or just
// so, which has the upgrade meet any of its steps.
func inBackground(t rdmanet.Transport) network {
	return network{stacks: [2]stack{{Transport: t, Background: true}, {Transport: t, Background: true}}, transport: t}
}

func simulated(n network) network {
	n.oneProcess, n.simulated = true, true
	return n
}

func (n network) beginsOn() rdmanet.Transport {
	if n.stacks[sideA].Background {
		return rdmanet.TCP
	}
	return n.transport
}

// tester compares one network with kernel TCP. It runs one program at a time, because
// Drain acts on the whole process.
type tester struct {
	t           testing.TB
	ours        network
	here, there lab.Host
	// patience is how long a call that must return may take on our network.
	patience time.Duration

	peer   *peer // serves one run after another, until one ends it
	lastID int
}

func newTester(t testing.TB, ours network, here, there lab.Host) *tester {
	tr := &tester{t: t, ours: ours, here: here, there: there, patience: *patience}
	t.Cleanup(func() {
		if tr.peer != nil {
			assert.Empty(t, tr.peer.end())
		}
	})
	return tr
}

// trial is a program's two runs.
type trial struct {
	program         program
	reference, ours *run
	failure         *failure
}

func (t *tester) try(p program, patience time.Duration) trial {
	reference := t.execute(kernelTCP(t.ours.oneProcess), p, testnet.Patience)
	if f := reference.failure; f != nil {
		f.class = "the model of TCP is wrong, since on kernel TCP " + f.class
		return trial{program: p, reference: reference, ours: &run{}, failure: f}
	}
	ours := t.execute(t.ours, p, patience)
	ours.compare(reference)
	return trial{program: p, reference: reference, ours: ours, failure: ours.failure}
}

// shrink returns a failing trial of a program as small as it can find in a minute or so.
func (t *tester) shrink(failed trial) trial {
	// Each hang costs the whole patience, so the first search has little. A busy
	// machine can mislead that one, so its result has to fail with full patience too.
	small := t.search(failed, t.patience/20)
	if confirmed, ok := t.reproduce(small.program, failed.failure.class, t.patience, 20); ok {
		return confirmed
	}
	return t.search(failed, t.patience)
}

// reproduce tries a program several times, since a failure may need a certain timing.
func (t *tester) reproduce(p program, class string, patience time.Duration, tries int) (trial, bool) {
	for range tries {
		if again := t.try(p, patience); again.failure != nil && again.failure.class == class {
			return again, true
		}
	}
	return trial{}, false
}

func (t *tester) search(best trial, patience time.Duration) trial {
	stop := time.Now().Add(*shrinkTime)
	progress := true
	keep := func(p program) bool {
		if time.Now().After(stop) {
			return false
		}
		again, ok := t.reproduce(p, best.failure.class, patience, 2)
		if ok {
			best, progress = again, true
		}
		return ok
	}
	withSteps := func(edit func([]step) []step) program {
		p := best.program
		p.steps = edit(slices.Clone(p.steps))
		return p
	}
	for progress {
		progress = false
		for width := (len(best.program.steps) + 1) / 2; width > 0; width /= 2 {
			for end := len(best.program.steps); end > 0; end -= width {
				keep(withSteps(func(s []step) []step { return slices.Delete(s, max(0, end-width), end) }))
			}
		}
		for i := range best.program.steps {
			for again := true; again; {
				again = slices.ContainsFunc(simpler(best.program.steps[i]), func(simple step) bool {
					return keep(withSteps(func(s []step) []step { s[i] = simple; return s }))
				})
			}
		}
		if p := best.program; p.ring != 0 {
			p.ring = 0
			keep(p)
		}
	}
	return best
}

// simpler returns the steps to try in place of one.
func simpler(s step) []step {
	var steps []step
	if s.Op.writes() && s.Op != opWrite {
		steps = append(steps, step{s.Side, opWrite, s.Arg})
	}
	if (s.Op.reads() || s.Op.writes()) && s.Arg > 1 {
		steps = append(steps, step{s.Side, s.Op, 1}, step{s.Side, s.Op, s.Arg / 2})
	}
	return steps
}

// report describes a failure that was found in one trial and shrunk to another.
func (t *tester) report(found, small trial) string {
	var b strings.Builder
	seed := found.program.seed
	fmt.Fprintf(&b, "seed %d: %s\n%s\n\n", seed, small.failure.class, small.failure.detail)
	fmt.Fprintf(&b, "The program, shrunk from %d steps:\n    %v\n\n", len(found.program.steps), small.program)
	fmt.Fprintf(&b, "On kernel TCP:\n%s\nOn ours:\n%s\n", &small.reference.transcript, &small.ours.transcript)
	fmt.Fprintf(&b, "Before it was shrunk: %s\n\n", found.failure.detail)
	test := fmt.Sprintf("-run '^%s$' ./integration/differential", t.t.Name())
	if strings.HasPrefix(t.t.Name(), "TestRDMA") {
		fmt.Fprintf(&b, "Repeat it, or without %s the whole program:\n    %s=%d %s=1 %s='%v' go run ./internal/testkit/lab/rxe -count 5 %s\n",
			envProgram, envSeed, seed, envPrograms, envProgram, small.program, test)
	} else {
		fmt.Fprintf(&b, "Repeat it, or without -program the whole program:\n    go test -count 20 -failfast %s -seed %d -programs 1 -program '%v'\n",
			test, seed, small.program)
	}
	if small.failure.stacks != "" {
		fmt.Fprintf(&b, "\nGoroutines of %s", small.failure.stacks)
	}
	return b.String()
}
