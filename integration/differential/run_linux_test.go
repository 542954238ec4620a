package differential

import (
	"fmt"
	"net/netip"
	"slices"
	"strings"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// look is how long a call that need not return is watched before the program goes on.
// No verdict rests on it: the call stays pending, and is judged when it does return.
const look = time.Millisecond

// failure is a breach of the rules.
type failure struct {
	// class is what a smaller program must show to count as the same failure.
	class  string
	detail string
	stacks string
}

// record is what became of one step.
type record struct {
	step
	returned bool
	result   result
	// exact says that timing had no part in the result, and no known difference.
	exact bool
}

// run is one execution of a program.
type run struct {
	*tester
	model
	network  network
	program  program
	patience time.Duration

	local      [2]*agent // nil for the end in the peer process
	replies    chan reply
	pending    []*call
	firstID    int
	records    []record
	used       map[int]string // the known difference that a call needed, by its id
	transcript strings.Builder
	failure    *failure
	memory     memory
}

// execute runs a program on a network, to its end or to its first failure.
func (t *tester) execute(n network, p program, patience time.Duration) *run {
	r := &run{tester: t, network: n, program: p, patience: patience, replies: make(chan reply, 64), used: map[int]string{}}
	r.loopback, r.strict = t.here.Addr() == t.there.Addr(), n.beginsOn() != rdmanet.TCP
	r.device = n.transport == rdmanet.RDMA
	equipment := &scope{TB: t.t}
	var simulator *testnet.Network
	if n.simulated {
		simulator = simulate(equipment, p, n.stacks[sideA].Background)
	}
	for _, s := range sides {
		if s == sideA || n.oneProcess {
			r.local[s] = &agent{reply: func(a reply) { r.replies <- a }, network: simulator, wrap: n.wrap}
		} else if t.peer == nil {
			t.peer = startPeer(t.t, t.here, t.there)
		}
	}

	r.connect()
	r.firstID = t.lastID + 1
	// The last steps end every pending call, and leave the processes as they were.
	for _, s := range slices.Concat(p.steps, []step{
		{Side: sideB, Op: opContinue}, {Side: sideA, Op: opClose}, {Side: sideB, Op: opClose},
		{Side: sideA, Op: opResume}, {Side: sideB, Op: opResume},
	}) {
		if r.failure == nil {
			r.take(s)
		}
	}
	if r.failure != nil {
		r.abandon()
	}
	if complaints := equipment.end(); complaints != "" {
		r.fail("the simulator objects", "%s", complaints)
	}
	return r
}

func (r *run) fail(class, format string, args ...any) {
	if r.failure == nil {
		r.failure = &failure{class: class, detail: fmt.Sprintf(format, args...)}
	}
}

func (r *run) send(q request) int {
	r.lastID++
	q.ID = r.lastID
	if a := r.local[q.Step.Side]; a != nil {
		a.serve(q)
	} else {
		r.peer.serve(q)
	}
	return q.ID
}

// receive returns the next reply, unless the limit passes or the peer process dies.
func (r *run) receive(limit time.Duration) (reply, bool) {
	var remote chan reply
	if r.peer != nil && !r.network.oneProcess {
		remote = r.peer.replies
	}
	// The limit is counted in slices, so that a stall of the whole machine uses up only one.
	for ; limit > 0; limit -= 100 * time.Millisecond {
		select {
		case a := <-r.replies:
			return a, true
		case a, ok := <-remote:
			if !ok {
				r.fail("the peer process died", "%v\n%s", r.peer.Wait(r.t), r.peer.Stderr())
			}
			return a, ok
		case <-time.After(min(limit, 100*time.Millisecond)):
		}
	}
	return reply{}, false
}

// ask makes requests outside the program, and returns their replies.
func (r *run) ask(requests ...request) []reply {
	first := r.lastID + 1
	for _, q := range requests {
		r.send(q)
	}
	replies := make([]reply, len(requests))
	for left := len(requests); left > 0; {
		a, ok := r.receive(testnet.Patience)
		if !ok {
			r.fail("set-up fails", "no answer to %v", requests[0].Step)
			break
		}
		if i := a.ID - first; i >= 0 {
			replies[i] = a
			left--
			if a.Result.Kind != kindOK {
				r.fail("set-up fails", "%v: %s", requests[i].Step, a.Result.Kind)
			}
		}
	}
	return replies
}

func (r *run) connect() {
	setUp := func(s side, o op, address string) request {
		return request{Step: step{Side: s, Op: o}, Stack: r.network.stacks[s], Ring: r.program.ring, Seed: r.program.seed, Address: address}
	}
	dialer, acceptor := r.program.dialer, r.program.dialer.other()
	host := [2]netip.Addr{r.here.Addr(), r.there.Addr()}[acceptor]
	address := r.ask(setUp(acceptor, opListen, netip.AddrPortFrom(host, 0).String()))[0].Text
	if r.failure != nil {
		return
	}
	for _, a := range r.ask(setUp(acceptor, opAccept, ""), setUp(dialer, opDial, address)) {
		if a.Transport != r.network.beginsOn() {
			r.fail("wrong transport", "the connection is on %v, want %v: %s", a.Transport, r.network.beginsOn(), a.Text)
		}
	}
	if r.ours.stacks[sideA].Background {
		r.makeBusy()
	}
}

// makeBusy brings most connections just to the brink of their upgrade. Every fourth gets its
// link first, which a short program on a slow machine would never see.
func (r *run) makeBusy() {
	rounds := 20 + int(r.program.seed/4%8)
	for began := time.Now(); r.failure == nil; {
		replies := r.ask(request{Step: step{sideA, opChat, rounds}}, request{Step: step{sideB, opChat, rounds}})
		if r.program.seed%4 != 0 || replies[sideA].Transport == r.network.transport {
			return
		}
		if time.Since(began) > testnet.Patience {
			r.fail("wrong transport", "a busy connection stays on TCP: %s", replies[sideA].Text)
		}
	}
}

// take makes one step, and waits for all that must follow from it.
func (r *run) take(s step) {
	r.records = append(r.records, record{step: s})
	fmt.Fprintf(&r.transcript, "%4d  %v\n", len(r.records), s)
	why := r.skips(s)
	onProcess := slices.Contains(processOps, s.Op)
	if onProcess && r.local[s.Side] != nil {
		why = "not in a process of its own"
	}
	if why != "" {
		fmt.Fprintf(&r.transcript, "        skipped: %s\n", why)
		r.lastID++
		return
	}

	c := &call{step: s}
	r.begin(c)
	if onProcess {
		r.signal(s)
	} else {
		offset := r.ends[s.Side].sent
		if s.Op.reads() {
			offset = r.ends[s.Side].got
		}
		c.id = r.send(request{Step: s, Offset: offset})
		r.pending = append(r.pending, c)
	}
	r.settle(c)
	r.noteMemory()
}

func (r *run) signal(s step) {
	if s.Op == opExit {
		r.send(request{Step: s})
	} else {
		r.lastID++
		r.peer.Signal(map[op]syscall.Signal{opStop: syscall.SIGSTOP, opContinue: syscall.SIGCONT, opKill: syscall.SIGKILL}[s.Op])
	}
	if s.Op == opExit || s.Op == opKill {
		_ = r.peer.Wait(r.t) // the status only says how it was ended
		r.pending = slices.DeleteFunc(r.pending, func(c *call) bool { return c.Side == s.Side })
		r.endPeer()
	}
}

func (r *run) endPeer() {
	if complaints := r.peer.end(); complaints != "" {
		r.fail("the lab objects", "%s", complaints)
	}
	r.peer = nil
}

// settle waits with patience for the calls that must return, and looks briefly at the others.
func (r *run) settle(latest *call) {
	for len(r.pending) > 0 && r.failure == nil {
		i := slices.IndexFunc(r.pending, r.mustReturn)
		limit := look
		if i >= 0 {
			limit = r.patience
			if r.pending[i].Op == opClose {
				limit += time.Second // the longest linger that a program sets
			}
		}
		a, ok := r.receive(limit)
		if ok {
			r.judge(a)
			continue
		}
		if i >= 0 && r.failure == nil {
			c := r.pending[i]
			r.fail(fmt.Sprintf("%s blocks", family(c.Op)), "%s has not returned in %v, and on TCP it must", r.name(c), limit)
			r.failure.stacks = r.stacks()
		}
		break
	}
	for _, c := range r.pending {
		allowed, _ := r.outcomes(c)
		if len(allowed) > 0 {
			r.writerOf(c.step).timing = true
		}
		if c == latest {
			fmt.Fprintf(&r.transcript, "        blocks\n")
		}
	}
}

func (r *run) judge(a reply) {
	i := slices.IndexFunc(r.pending, func(c *call) bool { return c.id == a.ID })
	if i < 0 {
		return
	}
	c, got := r.pending[i], a.Result
	r.pending = slices.Delete(r.pending, i, i+1)
	fmt.Fprintf(&r.transcript, "        %s = %v\n", r.name(c), got)

	allowed, byReference := r.outcomes(c)
	exact := byReference && (!c.mayTimeOut || len(c.refusal) == 1) || len(allowed) == 1 && allowed[0].least == allowed[0].most
	switch {
	case got.Wrong != "":
		r.fail(fmt.Sprintf("%s is wrong", family(c.Op)), "%s: %s", r.name(c), got.Wrong)
	case got.Dropped > 0 && r.strict:
		r.fail("a write is wrong", "%s took %d bytes from its file that it did not count", r.name(c), got.Dropped)
	case byReference || slices.ContainsFunc(allowed, func(o outcome) bool { return o.covers(got) }):
	case r.knownToReturn(c, got) != "":
		r.use(c, r.knownToReturn(c, got))
		exact = false
	case len(allowed) == 0:
		r.fail(fmt.Sprintf("%s returns %s", family(c.Op), got.Kind), "%s returned (%v), and on TCP it blocks", r.name(c), got)
	default:
		r.fail(fmt.Sprintf("%s returns %s", family(c.Op), got.Kind), "%s returned (%v), and TCP allows only %v", r.name(c), got, allowed)
	}
	if c.Op.reads() || c.Op.writes() {
		// Timing in one stream reaches the other only through a reset.
		w := r.writerOf(c.step)
		w.timing = w.timing || !exact || r.mayReset()
		exact = byReference && !c.mayTimeOut && !r.mayReset() || !w.timing
	}
	r.records[c.id-r.firstID] = record{step: c.step, returned: true, result: got, exact: exact}
	if contradiction := r.finish(c, got); contradiction != "" {
		r.fail("the counts disagree", "after %s: %s", r.name(c), contradiction)
	}
}

func (r *run) use(c *call, difference string) {
	if r.used[c.id] != difference {
		r.used[c.id] = difference
		fmt.Fprintf(&r.transcript, "        %s: known difference %q\n", r.name(c), difference)
	}
	r.ends[sideA].timing, r.ends[sideB].timing = true, true
}

func (r *run) name(c *call) string { return fmt.Sprintf("#%d %v", c.id-r.firstID+1, c.step) }

func family(o op) string {
	switch {
	case o.reads():
		return "a read"
	case o.writes():
		return "a write"
	}
	return string(o)
}

func (r *run) stacks() string {
	text := "the test's process:\n" + r.ask(request{Step: step{Side: sideA, Op: opStacks}})[0].Text
	if r.local[sideB] == nil && r.peer != nil && !r.ends[sideB].stopped {
		text += "\nthe peer process:\n" + r.ask(request{Step: step{Side: sideB, Op: opStacks}})[0].Text
	}
	return text
}

// abandon clears up after a failure, without relying on any call to return.
func (r *run) abandon() {
	if r.local[sideB] == nil && r.peer != nil {
		r.endPeer()
	}
	for _, a := range r.local {
		if a != nil {
			go a.close()
		}
	}
	rdmanet.Resume(r.network.stacks[sideA].Transport)
}

// compare holds a run against the reference, where neither was left to timing.
func (r *run) compare(reference *run) {
	for i, got := range r.records {
		want := reference.records[i]
		if r.failure != nil || !got.returned || !want.returned {
			continue
		}
		switch {
		case got.exact && want.exact && (got.result.N != want.result.N || got.result.Kind != want.result.Kind):
			r.fail(fmt.Sprintf("%s returns %s", family(got.Op), got.result.Kind),
				"#%d %v returned (%v), and on TCP (%v)", i+1, got.step, got.result, want.result)
		case got.result.Kind == want.result.Kind && got.result.Shape != want.result.Shape:
			r.fail("an error has the wrong shape",
				"#%d %v returned a %s, and on TCP a %s", i+1, got.step, got.result.Shape, want.result.Shape)
		}
	}
}
