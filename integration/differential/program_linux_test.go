package differential

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"strconv"
	"strings"
)

const (
	kiB = 1 << 10
	miB = 1 << 20
)

// side is an end of the connection. A is in the test's process, and B in the peer
// process if the network has one.
type side int

const (
	sideA side = iota
	sideB
)

var sides = []side{sideA, sideB}

func (s side) other() side    { return 1 - s }
func (s side) String() string { return "AB"[s : s+1] }

// op is what a step does.
type op string

// The argument of these is a number of bytes.
const (
	opRead         op = "Read"     // one call
	opReadFull     op = "ReadFull" // calls of Read until the buffer is full or one fails
	opRawRead      op = "RawRead"  // a peek and a read inside SyscallConn
	opWrite        op = "Write"
	opRawWrite     op = "RawWrite"
	opWriteBuffers op = "WriteBuffers"
	opCopyReader   op = "CopyFromReader"
	opCopyFile     op = "CopyFromFile"
)

// The argument of these is in milliseconds from now, and 0 clears the deadline.
const (
	opDeadline      op = "SetDeadline"
	opReadDeadline  op = "SetReadDeadline"
	opWriteDeadline op = "SetWriteDeadline"

	past    = -1
	distant = 3_600_000
)

const (
	opCopyToWriter op = "CopyToWriter" // to the end of the stream
	opCopyToFile   op = "CopyToFile"
	opWriteOn      op = "WriteUntilError" // single bytes, to a peer that has closed
	opLinger       op = "SetLinger"       // the argument is in seconds
	opCloseRead    op = "CloseRead"
	opCloseWrite   op = "CloseWrite"
	opClose        op = "Close"

	// These act on the library in an end's process, and do nothing to package net.
	opDrain  op = "Drain"
	opResume op = "Resume"
	opLimit  op = "LimitMemory" // the argument is what rings may still draw
	opSleep  op = "Sleep"       // for so many milliseconds, in which rings shrink and streams return

	// These act on the peer process.
	opStop     op = "Stop"
	opContinue op = "Continue"
	opExit     op = "Exit"
	opKill     op = "Kill"
)

var (
	readOps     = []op{opRead, opReadFull, opRawRead, opCopyToWriter, opCopyToFile}
	writeOps    = []op{opWrite, opRawWrite, opWriteBuffers, opCopyReader, opCopyFile, opWriteOn}
	deadlineOps = []op{opDeadline, opReadDeadline, opWriteDeadline}
	processOps  = []op{opStop, opContinue, opExit, opKill}
	libraryOps  = []op{opDrain, opResume, opLimit, opSleep}
	allOps      = slices.Concat(readOps, writeOps, deadlineOps, processOps, libraryOps, []op{opLinger, opCloseRead, opCloseWrite, opClose})
)

func (o op) reads() bool  { return slices.Contains(readOps, o) }
func (o op) writes() bool { return slices.Contains(writeOps, o) }

// step is one call. A read or write that blocks stays pending while the program goes
// on. A step that cannot be made, such as a second read beside a pending one, is
// skipped, so every sequence of steps is a program.
type step struct {
	Side side
	Op   op
	Arg  int
}

func (s step) String() string {
	if s.Arg == 0 {
		return fmt.Sprintf("%v.%s()", s.Side, s.Op)
	}
	return fmt.Sprintf("%v.%s(%d)", s.Side, s.Op, s.Arg)
}

type program struct {
	seed   uint64 // of the payloads and the simulator
	ring   int    // 0 for the default
	dialer side
	steps  []step
}

// String returns what parse reads.
func (p program) String() string {
	text := fmt.Sprintf("ring=%d dialer=%v", p.ring, p.dialer)
	for _, s := range p.steps {
		text += " " + s.String()
	}
	return text
}

func parse(seed uint64, text string) (program, error) {
	p := program{seed: seed}
	for _, word := range strings.Fields(text) {
		parts := strings.FieldsFunc(word, func(r rune) bool { return strings.ContainsRune("=.()", r) })
		parts = append(parts, "0", "0", "0")
		var err error
		switch {
		case parts[0] == "ring":
			p.ring, err = strconv.Atoi(parts[1])
		case word == "dialer=A", word == "dialer=B":
			p.dialer = side(parts[1][0] - 'A')
		case (parts[0] == "A" || parts[0] == "B") && slices.Contains(allOps, op(parts[1])):
			s := step{Side: side(parts[0][0] - 'A'), Op: op(parts[1])}
			s.Arg, err = strconv.Atoi(parts[2])
			if s.Arg < 0 && (s.Op.reads() || s.Op.writes()) || s.Arg == 0 && (s.Op == opRawRead || s.Op == opRawWrite) {
				err = strconv.ErrRange
			}
			p.steps = append(p.steps, s)
		default:
			err = strconv.ErrSyntax
		}
		if err != nil {
			return p, fmt.Errorf("%q is not like ring=64, dialer=A or B.Write(10): %w", word, err)
		}
	}
	return p, nil
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

// generator makes the steps of one program.
type generator struct {
	*rand.Rand
	program
	largest int
	unread  [2]int // an estimate of what each side has yet to read
}

// generate returns the program of a seed. Each program draws on only some kinds of
// step, so that those meet each other often.
func generate(seed uint64) program {
	g := &generator{Rand: rand.New(rand.NewPCG(seed, 0))}
	g.program = program{seed: seed, dialer: pick(g.Rand, sides...), ring: pick(g.Rand, 0, 0, 0, 64, 512, 4*kiB, 64*kiB)}
	g.largest = pick(g.Rand, 64, 4*kiB, 4*kiB, 128*kiB, 128*kiB, miB, 6*miB)
	if g.ring != 0 {
		g.largest = min(g.largest, 256*g.ring)
	}

	kinds := []func(side){g.write, g.write, g.write, g.read, g.read, g.read}
	for _, optional := range []struct {
		percent int
		kind    func(side)
	}{{50, g.deadline}, {25, g.deadline}, {35, g.halfClose}, {35, g.close}, {40, g.switchPath}, {20, g.pause}, {30, g.resize}, {20, g.raw}} {
		if g.IntN(100) < optional.percent {
			kinds = append(kinds, optional.kind)
		}
	}
	for range 2 + g.IntN(24) {
		pick(g.Rand, kinds...)(pick(g.Rand, sides...))
	}
	g.finish()
	return g.program
}

func (g *generator) add(s side, o op, arg int) { g.steps = append(g.steps, step{s, o, arg}) }

func (g *generator) size() int {
	switch g.IntN(8) {
	case 0:
		return g.IntN(3)
	case 1: // at the edge of a ring or a buffer
		return min(g.largest, max(g.ring, 1<<g.IntN(22))) - 1 + g.IntN(3)
	case 2, 3:
		return 1 + g.IntN(g.largest)
	default:
		return 1 + g.IntN(max(1, g.largest>>g.IntN(16)))
	}
}

func (g *generator) write(s side) {
	size := g.size()
	g.unread[s.other()] += size
	g.add(s, pick(g.Rand, opWrite, opWrite, opWrite, opWrite, opWriteBuffers, opCopyReader, opCopyFile), size)
}

func (g *generator) read(s side) {
	size := pick(g.Rand, g.size(), g.unread[s], g.unread[s], g.unread[s]+1, g.unread[s]/2)
	if size == 0 && g.IntN(4) > 0 {
		size = g.size()
	}
	g.unread[s] = max(0, g.unread[s]-size)
	if g.IntN(16) == 0 {
		g.readToEnd(s)
		return
	}
	g.add(s, pick(g.Rand, opReadFull, opReadFull, opRead), size)
}

func (g *generator) readToEnd(s side) {
	g.add(s, pick(g.Rand, opCopyToWriter, opCopyToWriter, opCopyToFile), 0)
}

func (g *generator) deadline(s side) {
	o := pick(g.Rand, deadlineOps...)
	g.add(s, o, pick(g.Rand, past, past, 1, 3, distant, 0))
	if g.IntN(2) == 0 {
		pick(g.Rand, g.read, g.write)(s)
	}
	if g.IntN(4) > 0 {
		g.add(s, o, pick(g.Rand, 0, 0, distant))
	}
}

func (g *generator) halfClose(s side) {
	g.add(s, pick(g.Rand, opCloseWrite, opCloseWrite, opCloseRead), 0)
}

func (g *generator) close(s side) {
	if g.IntN(3) == 0 {
		g.add(s, opLinger, pick(g.Rand, 0, 0, 0, 0, -1, -1, 1))
	}
	if g.IntN(2) == 0 {
		g.add(s, opClose, 0)
	}
}

func (g *generator) switchPath(s side) {
	g.add(s, opDrain, 0)
	for range g.IntN(3) {
		pick(g.Rand, g.read, g.write)(pick(g.Rand, sides...))
	}
	if g.IntN(3) > 0 {
		g.add(s, opResume, 0)
		if g.IntN(2) == 0 {
			g.add(s, opSleep, g.IntN(12))
		}
	}
}

func (g *generator) resize(s side) {
	if g.IntN(2) == 0 {
		g.add(s, opLimit, pick(g.Rand, 0, 16*kiB, 200*kiB, 4*miB))
		return
	}
	g.write(s)
	g.add(s.other(), opReadFull, g.unread[s.other()])
	g.unread[s.other()] = 0
	g.add(s, opSleep, g.IntN(8))
}

func (g *generator) raw(s side) {
	size := max(1, g.size())
	if g.IntN(2) == 0 {
		g.unread[s.other()] += size
		g.add(s, opRawWrite, size)
	} else {
		g.unread[s] = max(0, g.unread[s]-size)
		g.add(s, opRawRead, size)
	}
}

func (g *generator) pause(side) {
	g.add(sideB, opStop, 0)
	for range 1 + g.IntN(3) {
		pick(g.Rand, g.read, g.write, g.write, g.deadline, g.switchPath)(sideA)
	}
	if g.IntN(8) > 0 {
		g.add(sideB, opContinue, 0)
	}
}

// finish ends the streams in one of several ways and reads them to the end, which
// shows whether the counts of the writes were true.
func (g *generator) finish() {
	ending := g.IntN(10)
	leaver := pick(g.Rand, sides...)
	if ending == 0 {
		leaver = sideB
	}
	if g.IntN(4) > 0 {
		g.add(sideB, opContinue, 0)
	}
	if ending < 5 {
		if g.IntN(3) > 0 { // unread input would allow a reset
			g.add(leaver, opReadFull, g.unread[leaver])
		}
		g.write(leaver)
		if ending == 0 {
			g.add(sideB, pick(g.Rand, opExit, opKill), 0)
		} else {
			g.add(leaver, opClose, 0)
		}
	}
	g.add(sideB, opContinue, 0)
	for _, s := range sides {
		g.add(s, opDeadline, 0)
	}
	if ending < 5 {
		s := leaver.other()
		g.readToEnd(s)
		g.add(s, opWrite, 1+g.IntN(100))
		g.add(s, opWriteOn, 0)
		g.add(s, opRead, 1)
		return
	}
	for _, s := range sides {
		g.readToEnd(s)
	}
	for _, s := range []side{leaver, leaver.other()} {
		g.add(s, opCloseWrite, 0)
		g.readToEnd(s.other())
	}
}
