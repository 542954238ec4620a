package path

import (
	"fmt"
	"math"
	"math/rand/v2"

	"github.com/go-rdma/rdma/internal/wire"
)

// The model is two processes, each with a Stream, joined by a TCP connection, a session
// and links. Nothing happens by itself: a test chooses each event. An end drives its
// Stream by the rules that a real connection must keep, and checks what its program sees.

// lapse is a rule that the ends break, to show that it is needed.
type lapse string

const (
	noLapse          lapse = ""
	noLinger         lapse = "no linger 0 while bytes are owed"
	earlyFIN         lapse = "a FIN while bytes are owed"
	noResend         lapse = "unconfirmed bytes are not sent again"
	silentWithdrawal lapse = "the reader is not told of a withdrawal"
	noDialGuard      lapse = "Close does not wait for the marker of a Dial"
	hastyClose       lapse = "Close does not wait until its FIN has arrived"
	hastyUnsettled   lapse = "a part of a marker is given up as soon as the session is lost"
	forgottenReset   lapse = "a reset that a send has met is kept from the reader"
	deafClose        lapse = "a closed end that owes bytes reads nothing"
)

// situation is something that schedules must reach.
type situation string

// The causes of a reset. A reader that is reset for none of them fails the test.
const (
	unreadInput  situation = "reset: unread input, or a write after Close"
	exitOwing    situation = "reset: exit after a Write that a deadline ended"
	exitInMarker situation = "reset: exit in the marker step"
	dialedAgain  situation = "reset: a Dial's marker was not confirmed"
	exitOnRecord situation = "reset: exit before a record that carries nothing new"
	sessionLost  situation = "reset: session lost, and a withdrawal with it or the writer stopped"
)

const (
	cleanEOF        situation = "EOF after every byte"
	eofInRecord     situation = "EOF within a record"
	markedInDial    situation = "marker alone in Dial"
	lateAnswer      situation = "answer after Dial has returned"
	replyAndClose   situation = "server replies and closes while a marker is on its way"
	bothPropose     situation = "both ends propose at once"
	bothFramed      situation = "both directions are past their markers"
	refused         situation = "proposal refused"
	staleAccept     situation = "answer to a withdrawn proposal"
	replaced        situation = "proposal replaces one whose withdrawal was lost"
	expectInRead    situation = "direct read runs into a marker's offset"
	withdrawnInRead situation = "withdrawal frees a lookalike during a read"
	lookalike       situation = "lookalike settled by more bytes"
	copiedMarker    situation = "whole marker as payload"
	markerCut       situation = "deadline within a marker"
	recordCut       situation = "deadline within a record"
	resetInMarker   situation = "lifeline reset within a marker"
	stopInMarker    situation = "process stopped in the marker step"
	ringRead        situation = "bytes read from a ring"
	returned        situation = "run on a second link"
	emptyRun        situation = "empty run"
	resent          situation = "unconfirmed bytes sent again"
	skipped         situation = "bytes that came twice dropped"
	closedOwing     situation = "Close while bytes are owed"
	sendMetReset    situation = "a send takes the reset's error"
)

var situations = []situation{
	unreadInput, exitOwing, exitInMarker, dialedAgain, exitOnRecord, sessionLost,
	cleanEOF, eofInRecord, markedInDial, lateAnswer, replyAndClose, bothPropose, bothFramed, refused,
	staleAccept, replaced, expectInRead, withdrawnInRead, lookalike, copiedMarker, markerCut, recordCut,
	resetInMarker, stopInMarker, ringRead, returned, emptyRun, resent, skipped, closedOwing, sendMetReset,
}

const (
	all          = math.MaxInt32
	ringSize     = 24
	maxLeases    = 3
	maxProposals = 4
)

// markers holds each end's marker for each proposal; the first is for Dial's. A hash
// ends in a byte that plain payloads lack, since no payload can guess all of it.
var markers = func() (m [2][maxProposals + 1]wire.Marker) {
	source := rand.NewChaCha8([32]byte{})
	for side := range m {
		for i := range m[side] {
			marker := &m[side][i]
			_, _ = source.Read(marker.Hash[:])
			_, _ = source.Read(marker.Token[:])
			marker.Hash[len(marker.Hash)-1] = 0xff
		}
	}
	return m
}()

type message struct {
	kind     wire.Kind
	inDial   bool
	proposal Proposal
	at       wire.Offset
	token    wire.Token
}

// ring is one direction of a link: confirmed ≤ arrived ≤ len(bytes), and read ≤ arrived.
type ring struct {
	bytes                    string
	used                     bool
	arrived, confirmed, read int
}

type link struct {
	rings   [2]ring // by writer
	stopped bool
}

type shared struct {
	links    [maxLeases + 1]link
	leases   wire.LeaseID
	trusted  bool // a token has been returned
	lost     bool // the session
	rejoined bool
	cause    situation // of the connection's reset
}

type world struct {
	shared
	ends    [2]end // the dialer and the acceptor
	lapse   lapse
	reached map[situation]bool // may be nil
	failure string
}

type dialState uint8

const (
	dialed  dialState = iota
	calling           // Dial waits for the answer
	marking           // Dial waits for its token
	failing           // which can no longer come
)

// process is the state of an end apart from its Stream.
type process struct {
	socket
	dial     dialState
	answered bool // it may propose
	guard    bool // a Dial's marker is outstanding
	orphan   bool // the session in which the reader accepted is lost
	stopped  bool
	exited   bool

	log        string // all that the writer has taken
	counted    int    // how much of it Writes have returned
	writing    bool
	rest       string // of that Write
	sending    bool
	payload    int
	sendErr    error
	halfClosed bool
	proposals  Proposal
	proposedAt int

	got        int
	want       int // size of the Read in progress
	waiting    bool
	step       Step // in which the reader waits
	limit      int
	woken      bool
	done       bool // the reader has come to EOF or Reset
	closing    bool // the program has called Close, or exited
	gotAtClose int
	writtenTo  bool // the peer has been in a Write since then
}

type end struct {
	process
	Stream
	w             *world
	peer          *end
	side          int
	inbox         []message
	prefix, spare []byte
}

func newWorld(bufferSize int, l lapse) *world {
	w := &world{lapse: l}
	for side := range w.ends {
		e := &w.ends[side]
		e.w, e.peer, e.side, e.size = w, &w.ends[1-side], side, bufferSize
	}
	w.ends[0].dial = calling
	w.ends[0].tell(message{kind: wire.Call})
	return w
}

func (e *end) must(ok bool, rule string) {
	if !ok && e.w.failure == "" {
		e.w.failure = fmt.Sprintf("end %d: %s", e.side, rule)
	}
}

func (e *end) note(s situation, reached bool) {
	if reached && e.w.reached != nil {
		e.w.reached[s] = true
	}
}

func (e *end) running() bool { return !e.stopped && !e.exited }

// usable reports whether the program can call the connection.
func (e *end) usable() bool { return e.running() && !e.closing && e.dial == dialed }

// The session.

func (e *end) tell(m message) {
	if !e.w.lost {
		e.peer.inbox = append(e.peer.inbox, m)
	}
}

func (e *end) propose(int) bool {
	if !e.usable() || !e.answered || e.w.lost || e.proposals == maxProposals {
		return false
	}
	p, ok := e.Writer.Propose()
	if ok {
		e.proposals, e.proposedAt = p, len(e.log)
		e.tell(message{kind: wire.Propose, proposal: p, at: e.Writer.Offset()})
		e.note(bothPropose, e.peer.Writer.State() == Proposed)
	}
	return ok
}

// withdraw ends a Write's wait for the answer.
func (e *end) withdraw(int) bool {
	if !e.running() || !e.writing || !e.Writer.Withdraw() {
		return false
	}
	if e.w.lapse != silentWithdrawal {
		e.tell(message{kind: wire.Withdraw})
	}
	return true
}

func (e *end) expect(at wire.Offset, p Proposal) bool {
	was := e.Reader.State()
	if e.closing || !e.Reader.Expect(at, markers[e.peer.side][p].Hash) {
		return false
	}
	e.note(replaced, was == Expecting)
	e.orphan, e.woken = false, true
	return true
}

// hear handles the session's next message.
func (e *end) hear(int) bool {
	if !e.running() || len(e.inbox) == 0 {
		return false
	}
	m := e.inbox[0]
	e.inbox = e.inbox[1:]
	switch m.kind {
	case wire.Call:
		e.answered, e.guard = true, e.expect(0, 0)
		e.tell(message{kind: wire.Answer, inDial: e.guard})
	case wire.Answer:
		e.hearAnswer(m)
	case wire.Propose:
		if m.kind = wire.Refuse; e.expect(m.at, m.proposal) {
			m.kind = wire.Accept
		}
		e.tell(m)
	case wire.Accept:
		e.note(staleAccept, !e.Writer.Accept(m.proposal, markers[e.side][m.proposal]))
	case wire.Refuse:
		e.note(refused, true)
		if e.Writer.Awaits(m.proposal) {
			e.Writer.Withdraw()
		}
	case wire.Withdraw:
		e.note(withdrawnInRead, e.waiting && e.step == AwaitMarker)
		e.Reader.Withdrawn()
		e.guard, e.woken = false, true
	default:
		e.must(m.token == e.Writer.marker.Token, "the token that returns is the marker's")
		e.w.trusted, e.dial = true, dialed
	}
	return true
}

func (e *end) hearAnswer(m message) {
	e.answered = true
	switch {
	case !m.inDial:
		e.dial = dialed
	case e.dial == calling:
		p, ok := e.Writer.Propose()
		e.must(ok && e.Writer.Accept(p, markers[e.side][0]), "a new writer takes a marker")
		e.Writer.MarkAlone()
		e.dial = marking
		e.note(markedInDial, true)
	default:
		e.tell(message{kind: wire.Withdraw})
		e.note(lateAnswer, true)
	}
}

func (e *end) loseSession(int) bool {
	if e.w.lost {
		return false
	}
	e.w.lost = true
	for _, x := range [...]*end{e, e.peer} {
		x.inbox, x.guard, x.orphan = nil, false, true
		switch x.dial {
		case calling:
			x.dial = dialed
		case marking:
			x.dial = failing
		default:
		}
	}
	return true
}

func (e *end) rejoin(int) bool {
	if !e.w.lost || e.w.rejoined || !e.usable() || !e.peer.usable() {
		return false
	}
	e.w.lost, e.w.rejoined, e.answered, e.peer.answered = false, true, true, true
	return true
}

// dialTimeout ends Dial's wait. One that has sent a marker resets the connection.
func (e *end) dialTimeout(int) bool {
	if !e.running() || e.dial == dialed {
		return false
	}
	if e.dial != calling {
		e.resetFor(dialedAgain)
		e.closing, e.done = true, true
		e.release()
	}
	e.dial = dialed
	return true
}

// giveUp does what follows from a loss that cannot be mended.
func (e *end) giveUp(int) bool {
	if e.peer.exited && len(e.inbox) == 0 && e.loseSession(0) {
		return true
	}
	return e.dial == failing && e.dialTimeout(0)
}

// The kernel.

func (e *end) resetFor(cause situation) {
	if !e.dead {
		e.w.cause = cause
		e.reset(&e.peer.socket)
	}
}

// strayCause says why bytes may have reached an end that will not read them.
func (e *end) strayCause() situation {
	switch {
	case len(e.peer.log) > e.gotAtClose || e.writtenTo:
		return unreadInput
	case e.exited && e.Reader.State() == Expecting:
		return exitInMarker
	case e.exited:
		return exitOnRecord
	case e.peer.dial != dialed:
		return dialedAgain
	default:
		return ""
	}
}

func (e *end) transmit(n int) bool {
	n = min(n, len(e.out), e.peer.size-len(e.peer.in))
	switch {
	case n > 0 && e.peer.closed:
		e.peer.resetFor(e.peer.strayCause())
	case n > 0:
		e.out, e.peer.in = e.out[n:], e.peer.in+e.out[:n]
	case e.out == "" && e.shut && !e.dead && !e.peer.gotFIN:
		e.peer.gotFIN = true
	default:
		return false
	}
	return true
}

// release closes the socket, and lets go of the links.
func (e *end) release() {
	switch {
	case e.linger0 && e.exited && e.w.leases > 0 && len(e.log) > 0:
		e.resetFor(exitOwing)
	case e.linger0 && e.exited:
		e.resetFor(exitInMarker)
	case e.linger0:
		e.resetFor("")
	case e.in != "":
		e.resetFor(e.strayCause())
	}
	e.closed, e.shut, e.waiting, e.in = true, true, false, ""
	for id := range e.w.leases {
		e.w.links[id+1].stopped = true
	}
}

// Links.

func (e *end) lease(int) bool {
	w := e.w
	if !w.trusted || w.lost || w.leases == maxLeases || !e.usable() || !e.peer.usable() {
		return false
	}
	w.leases++
	return true
}

func (e *end) cut(int) bool {
	for id := range e.w.leases {
		if l := &e.w.links[id+1]; !l.stopped {
			l.stopped = true
			return true
		}
	}
	return false
}

// run returns the link and ring of the writer's run, or ones that stay empty.
func (e *end) run() (*link, *ring) {
	l := &e.w.links[0]
	if e.Writer.State() == OnLink {
		l = &e.w.links[e.Writer.Run()]
	}
	return l, &l.rings[e.side]
}

func (e *end) arrive(n int) bool {
	l, r := e.run()
	if l.stopped || r.arrived == len(r.bytes) {
		return false
	}
	r.arrived += min(n, len(r.bytes)-r.arrived)
	return true
}

func (e *end) confirm(n int) bool {
	l, r := e.run()
	if !e.running() || l.stopped || r.confirmed == r.arrived {
		return false
	}
	r.confirmed += min(n, r.arrived-r.confirmed)
	return true
}

// leave ends a run on a sound link, as for an overflow.
func (e *end) leave(int) bool {
	_, r := e.run()
	if !e.running() || e.Writer.State() != OnLink || r.confirmed < len(r.bytes) {
		return false
	}
	e.Writer.EndRun(uint64(len(r.bytes)), nil)
	return true
}
