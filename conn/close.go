package conn

import (
	"errors"
	"net"
	"os"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

const (
	// maxLinger is how long a closed stream keeps trying to give the lifeline what it owes.
	maxLinger = time.Minute
	// maxAwait is how long it keeps its socket for a call or a marker that may be on its way.
	maxAwait = 2 * time.Second
)

// tail is the writer's care for the end of the stream. Its turn guards it.
//
// When a Write returns, its bytes no longer need this process: they are in the peer's
// ring or in the kernel. So an exit loses nothing, and FIN means the end of the stream.
// A deadline can end that wait. Until those bytes are safe the lifeline has linger 0, so
// that an exit resets it, and no FIN is sent.
type tail struct {
	unsafe    bool          // the lifeline has linger 0 for that reason
	retry     *time.Timer   // of the chores, while they wait for the kernel or the device
	backoff   time.Duration // of that
	ended     bool          // FIN has been sent
	endErr    error
	endedOn   *lease // the last on which the session has been told of it
	closedAt  time.Time
	discarded int         // bytes of input on the lifeline since then
	arrived   ringbuf.Pos // in the newest ring, at the last look
	inputAt   time.Time   // when the first input was seen, in either place
}

// patience is how long to wait for a peer's device or session that does not answer.
func (s *stream) patience() time.Duration { return min(s.settings.StallTimeout/2, 2*time.Second) }

// secure ends a write by waiting until its bytes are safe.
func (s *stream) secure() {
	w := &s.wr
	if w.grace < firstWrite {
		w.grace = 0
	}
	if w.lease != nil {
		if s.publish(); w.confirmed == w.published && !w.unsafe {
			return
		}
	}
	s.awaitDevice()
	if w.owes && !w.has(closed|broken) {
		s.pay(func(owed []byte) (int, error) { return s.lifeline.Write(owed) })
	}
	if w.unsafe || !s.isSafe() {
		w.notify()
	}
}

// awaitDevice waits until all that was published is confirmed, the run has ended, or the call
// is interrupted.
func (s *stream) awaitDevice() {
	for w := &s.wr; w.lease != nil && !s.isConfirmed(); {
		if f := w.load(); f&changed != 0 {
			s.reviewRun()
		} else if f&(closed|expired|broken) == 0 {
			w.wait(f, link.Confirmed, w.published)
		} else {
			return
		}
	}
}

// pay sends what the writer owes. If the socket has failed, nothing is owed any more.
func (s *stream) pay(write func([]byte) (int, error)) {
	s.mu.Lock()
	owed, _ := s.path.Writer.Begin(0, 0)
	s.mu.Unlock()
	sent, err := s.send(func() (int64, error) {
		n, err := write(owed)
		return int64(n), err
	})
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) && !errors.Is(err, net.ErrClosed) {
		sent = len(owed)
	}
	s.endSend(sent, nil)
}

func (s *stream) isSafe() bool {
	w := &s.wr
	return w.has(broken) || !w.owes && (w.lease == nil || s.isConfirmed())
}

func (s *stream) doWritersChores() {
	for w := &s.wr; w.choresDue.Load() && w.turn.TryLock(); w.turn.Unlock() {
		s.tidy()
	}
}

// tidy does what the writer can do without waiting: it leaves a link that is over, pays
// what it owes, and once all is safe sends FIN and lets go of the socket.
func (s *stream) tidy() {
	w := &s.wr
	w.beginChores()
	if s.reviewRun(); w.has(gone) {
		return
	}
	s.Apply(func(p *path.Stream) { w.owes = p.Writer.Owes() })
	if w.owes && !w.has(broken) {
		s.pay(func(owed []byte) (int, error) { return sock.WriteNow(s.lifeline, owed) })
	}
	s.setUnsafe(!s.isSafe())
	closing := !w.closedAt.IsZero()
	lingering := w.unsafe || closing && s.mayMeetResend()
	awaited := closing && s.member.Needs()&peer.Socket != 0 && time.Since(w.closedAt) < maxAwait
	switch {
	case closing && time.Since(w.closedAt) > maxLinger, closing && !lingering && !awaited:
		s.letGo()
		return
	case closing && lingering:
		s.discardInput() // the peer may be closed, and owe bytes too
	}
	if !w.unsafe && !w.ended && (closing || w.has(shut)) {
		s.sendFIN()
	} else if w.ended {
		s.endLease() // one that has come since
	}
	if lingering || awaited {
		s.retryLater()
	}
}

// discardInput is called while a closed stream keeps its socket.
func (s *stream) discardInput() {
	w := &s.wr
	last := w.arrived
	w.arrived = s.newestArrival()
	if w.discarded += s.dropInput(); w.inputAt.IsZero() && (w.discarded > 0 || w.arrived > last) {
		w.inputAt = time.Now()
	}
}

// dropInput empties the socket of a closed stream. It breaks the reader first, since a read that is
// still in progress would take the bytes behind the gap for its next ones.
func (s *stream) dropInput() int {
	s.Apply(func(p *path.Stream) { p.Reader.Break(net.ErrClosed) })
	return sock.Discard(s.lifeline)
}

func (s *stream) newestArrival() ringbuf.Pos {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.leases) == 0 {
		return 0
	}
	return s.leases[len(s.leases)-1].arrived()
}

// mayMeetResend reports whether closing the socket could lose output, although the
// program has read all its input. The peer sends bytes again that this side's device has
// taken but not confirmed, and a closed socket would answer them with a reset. They come all
// at once. A peer that sends more, or for longer, is still writing, and has to get its error.
func (s *stream) mayMeetResend() bool {
	w := &s.wr
	most := int(s.rd.resendable.Load())
	if most == 0 || w.discarded > most || !w.inputAt.IsZero() && time.Since(w.inputAt) > s.patience() {
		return false
	}
	return w.counts[transport.TCP].Load()+w.overflowCount.Load() > 0 &&
		sock.HealthOf(s.lifeline).Unacked > 0 && !sock.InputOf(s.lifeline).FIN
}

func (s *stream) setUnsafe(unsafe bool) {
	w := &s.wr
	if !unsafe {
		if w.unsafe {
			_ = s.lifeline.SetLinger(s.programsLinger())
		}
		w.unsafe = false
		return
	}
	s.programsLinger()
	w.unsafe, _ = true, s.lifeline.SetLinger(0)
}

func (s *stream) retryLater() {
	w := &s.wr
	if w.backoff = min(max(2*w.backoff, time.Millisecond/4), 50*time.Millisecond); w.retry == nil {
		w.retry = time.AfterFunc(w.backoff, s.Changed)
	} else {
		w.retry.Reset(w.backoff)
	}
}

// sendFIN tells the session first, so that the peer can tell a half-close from an exit.
func (s *stream) sendFIN() {
	s.wr.ended = true
	s.endLease()
	s.wr.endErr = unwrapOp(s.lifeline.CloseWrite())
}

func (s *stream) endLease() {
	w := &s.wr
	s.mu.Lock()
	l, written := w.lease, w.published
	if n := len(s.leases); l == nil && n > 0 && s.leases[n-1].writing == unused {
		l = s.leases[n-1]
		written = l.written
	}
	s.mu.Unlock()
	if l != nil && l != w.endedOn {
		w.endedOn = l
		raceRelease()
		l.End(written)
	}
}

func (s *stream) closeWrite() error {
	w := &s.wr
	if w.has(closed) {
		return net.ErrClosed
	}
	// The chores may send the FIN first. Another would fail once the peer has closed too.
	again := w.has(shut)
	w.raise(shut)
	w.notify()
	if w.turn.TryLock() {
		defer s.leaveWriter()
		if again {
			w.ended, w.endErr = false, nil
		}
		s.tidy()
		return w.endErr
	}
	// A Write that is blocked in the socket wakes only if that is shut.
	var onSocket bool
	if s.Apply(func(p *path.Stream) { onSocket = p.Writer.State() != path.OnLink && !p.Writer.Owes() }); onSocket {
		if err := unwrapOp(s.lifeline.CloseWrite()); again || !errors.Is(err, syscall.ENOTCONN) {
			return err
		}
	}
	s.doWritersChores()
	return nil
}

// close fails all calls and sees the outgoing stream to safety. It reports whether the
// stream was open. It waits for the peer's device, never for its program.
func (s *stream) close() bool {
	w := &s.wr
	if !s.rd.close() {
		return false
	}
	w.close()
	w.turn.Lock()
	defer s.leaveWriter()
	if s.abortsAtClose() {
		s.letGo()
		return true
	}
	s.awaitConfirmation()
	if s.member.Needs()&peer.LoneMarker != 0 {
		s.awaitLoneMarker()
	}
	w.closedAt, w.arrived = time.Now(), s.newestArrival()
	s.tidy()
	// What is owed is lost at an exit, so wait while the kernel takes more of it.
	for last, since := -1, time.Now(); w.unsafe && time.Since(since) < s.patience(); s.tidy() {
		if unacked := sock.HealthOf(s.lifeline).Unacked; unacked != last {
			last, since = unacked, time.Now()
		}
		time.Sleep(time.Millisecond)
	}
	return true
}

// awaitConfirmation waits for bytes that no Write has waited for, while the device makes
// progress. Then it leaves them to the lifeline.
func (s *stream) awaitConfirmation() {
	w := &s.wr
	if w.lease == nil {
		return
	}
	s.publish()
	for last, since := w.confirmed, time.Now(); !s.isConfirmed(); time.Sleep(50 * time.Microsecond) {
		if w.confirmed != last {
			last, since = w.confirmed, time.Now()
		}
		if w.lease.Has(peer.Over) || time.Since(since) > s.patience() {
			s.endWriteRun()
			return
		}
		w.link.Poll(link.Confirmed)
	}
}

// awaitLoneMarker keeps an exit straight after Close from meeting the marker with a reset.
func (s *stream) awaitLoneMarker() {
	w := &s.wr
	for timeout := time.After(briefly); ; {
		w.lower(changed)
		if s.member.Needs()&peer.LoneMarker == 0 || w.pause(w.load()&^changed, timeout) {
			return
		}
	}
}

// letGo closes the socket and releases the links.
func (s *stream) letGo() {
	w := &s.wr
	s.member.BeginClose()
	var framed bool
	s.Apply(func(p *path.Stream) { framed = p.Writer.State() >= path.Framed })
	if framed && !w.unsafe && s.programsLinger() != 0 {
		// Unread input would turn the FIN into a reset, and the end of a stream that
		// is whole in the peer's ring into an error.
		_ = s.lifeline.CloseWrite()
		if !s.rd.has(shut) { // a socket that is shut for reading would not open its window again
			s.dropInput()
		}
	}
	raceRelease()
	w.raise(gone)
	s.watcher.Close()
	_ = s.lifeline.Close()
	if w.lease != nil {
		s.endWriteRun()
	}
	if w.unsafe = false; w.retry != nil {
		w.retry.Stop()
	}
	for _, timer := range [...]*time.Timer{w.pages.timer, w.stall.timer} {
		if timer != nil {
			timer.Stop()
		}
	}
	s.Changed()
	if s.rd.lent.Load() != nil {
		time.AfterFunc(s.patience(), s.endLending)
	}
	s.member.Close()
	bubble.Release()
	linkedStreams.remove(s)
}
