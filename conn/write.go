package conn

import (
	"errors"
	"net"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// writer is the writing side.
type writer struct {
	half
	turn sync.Mutex
	// A copy sets busy while it waits for its source. That keeps other writes out,
	// and lets Close and the chores in.
	busy   bool
	owes   bool // as the path state has it
	paused bool // a Write has waited for the first link
	grace  int  // what is left of firstWrite

	ring      ringbuf.Writer
	published ringbuf.Pos
	confirmed ringbuf.Pos
	pages     pages
	tail

	idle    sync.Cond // busy has been lowered
	stall   stallClock
	vectors net.Buffers // of the send in progress
	scratch [][]byte
}

// enter takes the writer's turn.
func (w *writer) enter() {
	w.turn.Lock()
	for w.busy {
		w.idle.Wait()
	}
}

func (s *stream) leaveWriter() {
	s.wr.turn.Unlock()
	if s.wr.choresDue.Load() {
		bubble.Avoid(s.doWritersChores)
	}
}

// block runs a call that may be slow, and keeps other writes out meanwhile.
func (s *stream) block(call func()) {
	w := &s.wr
	w.busy = true
	s.leaveWriter()
	call()
	w.turn.Lock()
	w.busy = false
	w.idle.Broadcast()
}

func (s *stream) write(p []byte) (int, error) {
	if s.wr.enter(); !s.wr.onlyCopies(len(p)) && bubble.Inside() {
		s.leaveWriter()
		return callOutside((*stream).write, s, p)
	}
	defer s.leaveWriter()
	n, err := s.fill(p)
	s.secure()
	return n, err
}

func (s *stream) writeBuffers(v *net.Buffers) (total int64, err error) {
	w := &s.wr
	w.enter()
	defer s.leaveWriter()
	defer s.secure()
	for len(*v) > 0 && err == nil {
		var n int
		switch {
		case len((*v)[0]) == 0:
			err = w.load().interruption()
		case w.lease != nil, w.grace > 0:
			n, err = s.fill((*v)[0])
		default:
			n, err = s.writeLifeline(*v)
		}
		total += int64(n)
		for ; len(*v) > 0 && n >= len((*v)[0]); *v = (*v)[1:] {
			n, (*v)[0] = n-len((*v)[0]), nil
		}
		if n > 0 {
			(*v)[0] = (*v)[0][n:]
		}
	}
	return total, err
}

// fill gives p to the ring or the lifeline, as the path state says. secure follows.
func (s *stream) fill(p []byte) (n int, err error) {
	w := &s.wr
	if len(p) == 0 {
		return 0, s.writeNothing()
	}
	if w.grace > 0 && w.has(broken) { // a read has reported the reset, so this is no first write
		w.grace = 0
	}
	s.rewindIfEmpty()
	for n < len(p) && err == nil {
		var space []byte
		if w.lease == nil {
			var sent int
			sent, err = s.writeLifeline([][]byte{p[n:]})
			n += sent
		} else if space, err = s.awaitSpace(len(p) - n); space != nil {
			n += s.copyToRing(space, p[n:])
		}
	}
	if err != nil && len(p) <= w.grace && !w.has(shut) && (errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET)) {
		n, err = len(p), nil
	}
	if w.grace = max(0, w.grace-n); err != nil && !isInterruption(err) {
		w.grace = 0
	}
	return n, err
}

// partPublisher is a link's driver for which each confirmation costs a completion, and
// often a wake-up.
type partPublisher interface {
	// PublishPart is Publish with no confirmation. A Publish of further bytes follows without a wait.
	PublishPart(pos ringbuf.Pos)
}

// copyToRing fills the start of space from p, and returns how much that was. It is one chunk,
// or all that fits where one confirmation can cover many.
func (s *stream) copyToRing(space, p []byte) (n int) {
	w := &s.wr
	space, chunk := space[:min(len(space), len(p))], w.link.chunk
	if len(space) > chunk {
		parts, ok := w.link.Driver.(partPublisher)
		for ; ok && len(space)-n > chunk; n += chunk {
			w.ring.Advance(link.Copy(space[n:n+chunk], p[n:]))
			raceRelease()
			parts.PublishPart(w.ring.Written())
			s.notePublished()
		}
	}
	last := link.Copy(space[n:min(len(space), n+chunk)], p[n:])
	s.advance(last)
	return n + last
}

// firstWrite is how much TCP takes in the first write after the peer's Close. A link record
// draws the reset before the bytes behind it, so the call that has sent one must not fail yet.
const firstWrite = 64 << 10

// writeNothing fails as an empty write to the socket does.
func (s *stream) writeNothing() error {
	s.reviewRun()
	err := s.wr.load().writeError()
	if err == nil && s.wr.lease == nil {
		_, err = s.send(func() (int64, error) {
			_, err := s.lifeline.Write(nil)
			return 0, err
		})
	}
	return err
}

func (f flags) writeError() error {
	if f&(closed|expired) == 0 && f&(shut|broken) != 0 {
		return errBrokenPipe
	}
	return f.interruption()
}

// minWait is the least room that a blocked writer waits for. Waiting for less
// would have it follow the reader byte by byte.
const minWait = 4 << 10

// roomToWaitFor is for a writer at a full ring that has want bytes left. On shared memory the other
// half keeps the reader busy, and a gRPC stream rings a third fewer doorbells. A device's
// bytes are also those on the wire, so its writer goes on sooner. So does that of a claimed
// link, which has no stall clock to wake it if its reader stops short of half.
func (l *lease) roomToWaitFor(want int) int {
	if l.Direct() && !l.Claimed() {
		return len(l.Out) / 2
	}
	return min(max(want, minWait), len(l.Out)/4)
}

// awaitSpace returns the next free bytes of the ring, waiting for at least one. want is
// how many the caller has. It returns nothing once the run has ended.
func (s *stream) awaitSpace(want int) ([]byte, error) {
	w := &s.wr
	for w.lease != nil {
		f := w.load()
		if f != 0 {
			if err := f.writeError(); err != nil {
				return nil, err
			}
			if f&clockFired != 0 {
				w.lower(clockFired)
				w.stall.running = false
			}
			s.reviewRun()
			continue
		}
		if span := w.ring.Space(); span.Length > 0 {
			return span.In(w.link.memory), nil
		}
		if !s.refreshCredit() || w.ring.Space().Length > 0 {
			continue
		}
		until := w.ring.Credited() + ringbuf.Pos(w.lease.roomToWaitFor(want))
		if s.publish(); w.ring.IsAtWindowsEnd() {
			if s.passWindowsEnd(want) {
				continue
			}
			until = w.ring.Written()
		}
		if !s.isStalled(want) {
			w.wait(f, link.Credit, until)
		} else if s.awaitDevice(); w.lease != nil && s.isConfirmed() {
			s.overflow()
		}
	}
	return nil, nil
}

// refreshCredit asks the link how far the peer has read, and reports whether the
// answer made sense.
func (s *stream) refreshCredit() bool {
	err := s.wr.ring.Credit(s.wr.link.Position(link.Credit))
	if err != nil {
		s.reset(err)
	}
	return err == nil
}

// advance takes n filled bytes into the stream, and publishes each full chunk.
func (s *stream) advance(n int) {
	w := &s.wr
	w.ring.Advance(n)
	if w.ring.Written()-w.published >= ringbuf.Pos(w.link.chunk) {
		s.publish()
	}
}

func (s *stream) publish() {
	w := &s.wr
	written := w.ring.Written()
	if written == w.published {
		return
	}
	raceRelease()
	confirmed := w.link.Publish(written) // first, since the peer may be polling
	if s.notePublished(); confirmed {
		w.confirmed = written
		if w.needsTrim(0) {
			s.armTrim()
		}
	}
}

// notePublished counts the bytes that the link has just been told of.
func (s *stream) notePublished() {
	w := &s.wr
	n := int(w.ring.Written() - w.published)
	w.counts[w.link.transport].Add(uint64(n))
	w.worked(n)
	w.published = w.ring.Written()
}

// worked follows a copy of n bytes to or from the run's ring.
func (h *half) worked(n int) {
	if h.link.isDirect() {
		h.spinner.Worked(n)
	} else {
		h.spinner.WorkedOnDevice(n)
	}
}

// beginWriteRun follows a link record that the kernel has taken. The caller holds mu.
func (s *stream) beginWriteRun(id wire.LeaseID) {
	w, l := &s.wr, s.writable()
	if w.grace = firstWrite; l == nil || l.ID != id {
		s.path.Writer.EndRun(0, nil)
		return
	}
	w.beginRun(l, l.Out, l.OutOrigin)
	l.writing, w.ring = inUse, ringbuf.NewWriter(l.Size(), l.written)
	w.start, w.published, w.confirmed = l.written, l.written, l.written
	w.overflowed, w.stall.length, w.stall.slow = nil, 0, 0
	// The reader has read all that came before, from this stream or the last.
	if w.pages.seen, w.pages.nextLook = l.written, l.written+rewindEvery; l.OutOrigin != nil {
		w.ring.Rewind()
		w.ring.SetWindow(l.window)
		l.OutOrigin.Store(uint64(l.written))
	}
}

// reviewRun ends the run if its link has stopped, or the peer reads it no more.
func (s *stream) reviewRun() {
	w := &s.wr
	if w.lower(changed); w.lease != nil && w.lease.Has(peer.Over) {
		s.endWriteRun()
	}
}

var errUnconfirmed = errors.New("the peer's device did not confirm the last bytes")

// endWriteRun leaves the link. What it has not confirmed is then owed to the lifeline.
func (s *stream) endWriteRun() {
	w := &s.wr
	l, written := w.lease, w.ring.Written()
	var again []byte
	if s.publish(); !s.isConfirmed() {
		l.Fail(errUnconfirmed, false)
		s.isConfirmed()
		for pos := max(w.confirmed, w.ring.Credited()); pos < written; {
			part := w.ring.Span(pos, written).In(l.Out)
			again, pos = append(again, part...), pos+ringbuf.Pos(len(part))
		}
	}
	s.mu.Lock()
	s.path.Writer.EndRun(uint64(written-w.start), again)
	l.writing, l.written, w.owes = finished, written, s.path.Writer.Owes()
	s.mu.Unlock()
	w.endRun()
	w.setOnSocket(true)
	s.releaseLeases()
}

// isConfirmed reports whether the peer's device has all that was published.
func (s *stream) isConfirmed() bool {
	w := &s.wr
	if w.confirmed < w.published {
		w.confirmed = max(w.confirmed, w.link.Position(link.Confirmed))
	}
	return w.confirmed >= w.published
}

// writeLifeline makes one send, and returns how much of parts it has taken. That is
// nothing if it has begun a run on a link.
func (s *stream) writeLifeline(parts [][]byte) (int, error) {
	total := 0
	for _, p := range parts {
		if total += len(p); total >= path.MaxSend {
			break
		}
	}
	prefix, payload, err := s.beginSend(total)
	if err != nil {
		return 0, err
	}
	w := &s.wr
	if w.scratch = w.scratch[:0]; len(prefix) > 0 {
		w.scratch = append(w.scratch, prefix)
	}
	for i, n := 0, payload; n > 0; i++ {
		p := parts[i][:min(len(parts[i]), n)]
		w.scratch, n = append(w.scratch, p), n-len(p)
	}
	sent, err := s.send(func() (int64, error) {
		if len(w.scratch) == 1 {
			n, err := s.lifeline.Write(w.scratch[0])
			return int64(n), err
		}
		w.vectors = w.scratch
		return w.vectors.WriteTo(s.lifeline)
	})
	clear(w.scratch)
	return s.endSend(sent, parts[0]), err
}

// briefly is how long a Write waits for the answer to its proposal, or for the link of a
// connection that has just been accepted, and a Close for a marker that is on its way.
const briefly = 25 * time.Millisecond

// beginSend starts a send for n bytes, which endSend must follow unless it fails.
func (s *stream) beginSend(n int) (prefix []byte, payload int, err error) {
	w := &s.wr
	s.hold(&w.half, peer.Answer|peer.Link)
	if s.pace(); s.member.Needs()&(peer.Activity|peer.Proposal|peer.Link) != 0 && w.counts[transport.TCP].Load() < firstBytes {
		n = min(n, firstSend)
	}
	if s.member.Needs()&peer.Proposal != 0 && w.load().writeError() == nil && sock.HasRoom(s.lifeline) {
		s.member.Propose()
	}
	var timeout <-chan time.Time
	for {
		w.lower(changed)
		f := w.load() &^ changed
		if err := f.writeError(); err != nil {
			return nil, 0, err
		}
		s.mu.Lock()
		if s.path.Writer.State() != path.Proposed && (w.paused || s.member.Needs()&peer.Pause == 0) {
			var id wire.LeaseID
			if l := s.writable(); l != nil {
				id = l.ID
			}
			prefix, payload = s.path.Writer.Begin(n, id)
			s.mu.Unlock()
			return prefix, payload, nil
		}
		s.mu.Unlock()
		if timeout == nil {
			timeout = time.After(w.shortened(briefly))
		}
		if w.pause(f, timeout) {
			w.paused, timeout = true, nil
			s.member.Withdraw()
		}
	}
}

// endSend takes what the kernel has taken, and returns how much of it was the program's.
func (s *stream) endSend(sent int, payload []byte) int {
	w := &s.wr
	s.mu.Lock()
	n := s.path.Writer.Sent(sent, payload)
	if s.path.Writer.State() == path.OnLink {
		s.beginWriteRun(s.path.Writer.Run())
	}
	w.owes = s.path.Writer.Owes()
	s.mu.Unlock()
	if s.count(&w.half, n); w.lease != nil {
		w.setOnSocket(false)
		s.refreshCredit()
	}
	return n
}

// connectionErrors are those with which the kernel ends a connection. A copy can also
// fail with one of its file.
var connectionErrors = []syscall.Errno{
	syscall.ECONNRESET, syscall.ECONNABORTED, syscall.ECONNREFUSED, syscall.ETIMEDOUT, syscall.EPROTO, syscall.EACCES,
	syscall.EHOSTUNREACH, syscall.EHOSTDOWN, syscall.ENETUNREACH, syscall.ENETDOWN,
}

// send writes to the lifeline, and keeps an error that a read would otherwise have got.
func (s *stream) send(write func() (int64, error)) (int, error) {
	s.sending.Lock()
	defer s.sending.Unlock()
	n, err := write()
	if err == nil {
		return int(n), nil
	}
	switch err = unwrapOp(err); {
	case s.wr.has(closed) && errors.Is(err, os.ErrDeadlineExceeded):
		err = net.ErrClosed
	case errors.Is(err, net.ErrClosed) && !s.wr.has(closed):
		err = errBrokenPipe // the stream has been reset
	case slices.ContainsFunc(connectionErrors, func(e syscall.Errno) bool { return errors.Is(err, e) }):
		cause := err
		s.cause.CompareAndSwap(nil, &cause)
	}
	return int(n), err
}
