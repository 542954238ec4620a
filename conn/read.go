package conn

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// reader is the reading side.
type reader struct {
	half
	turn       sync.Mutex
	ring       ringbuf.Reader
	resendable atomic.Int64          // the most that the peer may send again, after a run on RDMA
	lent       atomic.Pointer[lease] // whose ring a copy is writing from
	overflows  bool                  // the run in progress ends at end
	end        ringbuf.Pos
	giveUpAt   time.Time // on the session, once the lifeline has ended during this run
	ahead      readAhead

	_ [64]byte // keeps the writer's fields off these cache lines
}

func (s *stream) leaveReader() {
	s.rd.turn.Unlock()
	if s.rd.choresDue.Load() {
		bubble.Avoid(s.doReadersChores)
	}
}

// doReadersChores ends a run that is over, and reads a marker that has come alone.
func (s *stream) doReadersChores() {
	r := &s.rd
	for ; r.choresDue.Load() && !r.has(lending) && r.turn.TryLock(); r.turn.Unlock() {
		if r.has(lending) { // the copy does them when its write has ended
			continue
		}
		r.beginChores()
		if r.lease != nil && (s.wr.has(gone) || r.lease.Has(peer.Over)) {
			if data, over := s.ringData(); len(data) == 0 && over || s.wr.has(gone) {
				s.endReadRun()
			}
		}
		if r.has(inputReady) && s.member.Needs()&peer.LoneMarker != 0 {
			r.lower(inputReady)
			s.readLoneMarker()
		}
	}
}

func (s *stream) read(p []byte) (int, error) {
	r := &s.rd
	if r.has(closed) {
		return 0, net.ErrClosed
	}
	if r.has(expired) && len(p) > 0 { // net/http's server makes such a read for each request
		return 0, os.ErrDeadlineExceeded
	}
	if r.turn.Lock(); !r.onlyCopies() && bubble.Inside() {
		s.leaveReader()
		return callOutside((*stream).read, s, p)
	}
	defer s.leaveReader()
	if len(p) == 0 {
		return 0, (r.load() & closed).interruption()
	}
	data, n, err := s.next(p, true)
	if data == nil {
		return n, err
	}
	return s.copyRing(p, data), nil
}

// copyRing consumes into p the ring's data, and what arrives behind it meanwhile.
func (s *stream) copyRing(p, data []byte) (n int) {
	for len(data) > 0 {
		copied := link.Copy(p[n:], data[:min(len(data), s.rd.link.chunk)])
		s.consume(copied)
		if n += copied; n == len(p) {
			break
		}
		data, _ = s.ringData()
	}
	return n
}

// next finds the stream's next bytes. It returns those that are in a ring, and reads
// those on the lifeline into p. If p is nil it leaves them there, and returns nothing.
// So it does if it may not block and would.
func (s *stream) next(p []byte, block bool) (ring []byte, n int, err error) {
	for r := &s.rd; ; {
		f := r.load()
		if err := f.interruption(); err != nil {
			return nil, 0, err
		}
		if f&lending != 0 {
			if f&shut != 0 {
				return nil, 0, io.EOF
			}
			if !block {
				return nil, 0, nil
			}
			r.pause(f, nil)
			continue
		}
		if f&hasAhead != 0 {
			n, err := r.takeAhead(p)
			return nil, n, err
		}
		if r.lease == nil {
			if block {
				s.hold(&r.half, peer.Answer)
			}
			if n, done, err := s.readLifeline(p, f, block); done {
				return nil, n, err
			}
			continue
		}
		switch data, over := s.ringData(); {
		case len(data) > 0:
			return data, 0, nil
		case over:
			s.endReadRun()
		case f&(changed|inputReady) != 0:
			if r.lower(changed); f&inputReady != 0 {
				r.lower(inputReady)
				s.lookAtLifeline()
			}
		case f&shut != 0:
			if r.link.Poll(link.Arrived) > r.ring.Arrived() {
				continue
			}
			if !sock.InputOf(s.lifeline).Data {
				return nil, 0, io.EOF
			}
			s.lookAtLifeline()
		case !block:
			return nil, 0, nil
		default:
			r.wait(f, link.Arrived, r.ring.Arrived()+1)
		}
	}
}

var errShortRing = errors.New("the link stopped before all that the peer had written was in its ring")

func (l *lease) arrived() ringbuf.Pos { return l.Position(link.Arrived) }

// takeArrivals asks the link how far the peer has written.
func (r *reader) takeArrivals() error {
	err := r.ring.Arrive(r.link.Position(link.Arrived))
	if r.link.origin != nil { // after the position, for whose bytes it holds
		r.ring.SetOrigin(ringbuf.Pos(r.link.origin.Load()))
	}
	return err
}

// ringData returns the next bytes in the ring or, if there are none, whether the run is
// over. It asks the link only when it knows of none, since the answer lies in memory that
// the peer keeps writing.
func (s *stream) ringData() (data []byte, over bool) {
	r := &s.rd
	if r.ring.Data().Length == 0 {
		_ = r.takeArrivals() // its error counts only if no data comes, and is then found again
	}
	if span := r.ring.Data(); span.Length > 0 {
		return span.In(r.link.memory), false
	}
	l, state := r.lease, r.lease.State() // before the position, which is final once the link has stopped
	err := r.takeArrivals()
	switch span := r.ring.Data(); {
	case span.Length > 0:
		return span.In(r.link.memory), false
	case err != nil:
	case r.overflows && r.ring.Consumed() >= r.end:
		return nil, true
	case state&peer.PeerEnded != 0 && r.ring.Consumed() >= l.Final():
		return nil, true
	case state&peer.Stopped == 0:
		return nil, false
	case state&peer.PeerEnded != 0:
		err = errShortRing
	case l.Broken():
		err = ringbuf.ErrProtocol
	}
	if err != nil {
		s.reset(err)
	}
	return nil, true
}

// consume gives the first n bytes of the ring's data back to the peer.
func (s *stream) consume(n int) {
	r := &s.rd
	raceAcquire()
	r.ring.Advance(n)
	r.counts[r.link.transport].Add(uint64(n))
	r.link.ReturnCredit(r.ring.Consumed())
	r.worked(n)
}

// beginReadRun follows a link record. A lease that has been let go of had nothing in it.
func (s *stream) beginReadRun() {
	r := &s.rd
	s.mu.Lock()
	l := s.find(s.path.Reader.Run())
	if l == nil || l.reading != unused {
		s.path.Reader.EndRun(0)
		s.mu.Unlock()
		return
	}
	l.reading = inUse
	s.mu.Unlock()
	r.beginRun(l, l.In, l.InOrigin)
	r.ring, r.giveUpAt, r.watcher = ringbuf.NewReader(l.Size(), l.read), time.Time{}, &s.watcher
	r.start, r.overflows, r.overflowed = l.read, false, nil
	if !l.Direct() {
		r.resendable.Store(int64(len(l.In) + wire.RecordSize))
	}
	r.setOnSocket(false)
	s.findRunEnd()
}

func (s *stream) endReadRun() {
	r := &s.rd
	raceAcquire()
	l := r.lease
	s.mu.Lock()
	s.path.Reader.EndRun(uint64(r.ring.Consumed() - r.start))
	if l.read, l.reading = r.ring.Consumed(), finished; r.overflows {
		l.reading = unused
	}
	s.mu.Unlock()
	// Bytes that follow the peer's close on a sound link have overflowed too.
	if r.overflowed = l; r.overflows {
		l.Resume()
	}
	r.endRun()
	r.setOnSocket(true)
	s.releaseLeases()
}

var (
	errPeerMoved = errors.New("the peer moved to TCP")
	errPeerLeft  = errors.New("the peer's TCP connection has ended")
)

// lookAtLifeline acts on input that comes during a run on a link. A record there means
// that the run has ended, and a reset that the writer is gone. After a FIN the session
// says where the ring ends, unless the writer has exited. Stopping the link makes the
// ring's end certain in every case.
func (s *stream) lookAtLifeline() {
	r := &s.rd
	switch in := sock.InputOf(s.lifeline); {
	case r.overflows:
	case in.Data:
		s.mu.Lock()
		room := s.path.Reader.Spare()
		s.mu.Unlock()
		_, _, _ = s.readSocket(room, false, false)
		s.findRunEnd()
	case !in.FIN && !in.Reset:
	case r.giveUpAt.IsZero():
		patience := s.patience()
		if in.Reset {
			patience /= 16 // a release is on its way, or nothing
		}
		r.giveUpAt, r.watcher = time.Now().Add(patience), nil
		time.AfterFunc(patience, s.lifelineReady)
	case !time.Now().Before(r.giveUpAt):
		r.lease.Fail(errPeerLeft, false)
	}
}

// readLifeline takes one step between runs, and reports whether that ends the call.
func (s *stream) readLifeline(p []byte, f flags, block bool) (n int, done bool, err error) {
	s.mu.Lock()
	pr := &s.path.Reader
	step, room := pr.Next(), p[:min(len(p), pr.Direct())]
	switch step {
	case path.TakeHeld:
		n = pr.Take(p)
	case path.ReadSpare, path.AwaitMarker:
		room = pr.Spare()
	case path.Reset:
		err = cmp.Or((s.rd.load() & closed).interruption(), resetError(pr.Err()))
	case path.EOF:
		err = io.EOF
	}
	s.mu.Unlock()

	switch step {
	case path.ReturnToken:
		s.returnToken()
		return 0, false, nil
	case path.ReadRing:
		s.beginReadRun()
		return 0, false, nil
	case path.AwaitMarker:
		s.awaitMarker(room, f, block)
		return 0, !block, nil
	case path.ReadDirect, path.ReadSpare:
		if len(room) == 0 {
			return 0, true, nil
		}
		n, done, err = s.readSocket(room, step == path.ReadDirect, block)
	default:
		done = true
	}
	s.count(&s.rd.half, n)
	return n, done, err
}

func (s *stream) returnToken() {
	s.mu.Lock()
	token := s.path.Reader.TakeToken()
	s.mu.Unlock()
	s.member.Marked(token)
}

// readSocket reads the lifeline once, into the program's buffer or the reader's spare room.
func (s *stream) readSocket(room []byte, direct, block bool) (n int, done bool, err error) {
	if block {
		n, err = s.lifeline.Read(room)
	} else if n, err = sock.ReadNow(s.lifeline, room); n == 0 && err == nil {
		return 0, true, nil
	}
	if n == 0 {
		err = s.lifelineEnded(unwrapOp(err))
		return 0, err != nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if !direct {
		s.path.Reader.Hold(n)
		return 0, false, nil
	}
	n = s.path.Reader.Received(room[:n])
	return n, n > 0, nil
}

// lifelineEnded takes the error of a read, and returns it unless the path state decides.
// A stream without records fails exactly as its socket does.
func (s *stream) lifelineEnded(err error) error {
	switch {
	case s.rd.has(closed) && errors.Is(err, os.ErrDeadlineExceeded), s.wr.has(gone):
		return net.ErrClosed
	case errors.Is(err, os.ErrDeadlineExceeded), err == io.EOF && s.rd.has(shut):
		return err
	}
	if err != io.EOF {
		s.wr.raise(broken) // a link may not have heard of it yet
	}
	s.mu.Lock()
	bare, marked := s.path.Reader.State() == path.Bare, s.path.Writer.State() >= path.Framed
	s.mu.Unlock()
	if bare {
		if err == io.EOF && marked { // the write of a marker may have taken the socket's error
			return cmp.Or(s.takenError(), err)
		}
		return err
	}
	if err == io.EOF {
		err = s.takenError()
	}
	s.Apply(func(p *path.Stream) { p.Reader.Ended(err) })
	return nil
}

// takenError returns nil if the end of the lifeline was the peer's FIN. The kernel tells
// only one call of a reset: if that was a write, reads see an end.
func (s *stream) takenError() error {
	if sock.HealthOf(s.lifeline).Closed {
		s.sending.Lock()
		defer s.sending.Unlock()
	}
	if cause := s.cause.Load(); cause != nil {
		return *cause
	}
	return nil
}

// awaitMarker waits for the rest of a marker, or for the news that it is none. Without a
// session that news cannot come, and the rest is given the time that a close would give.
func (s *stream) awaitMarker(room []byte, f flags, block bool) {
	r := &s.rd
	if f&(changed|inputReady) != 0 {
		r.lower(changed | inputReady)
		return
	}
	s.mu.Lock()
	ended := s.path.Reader.HasEnded()
	s.mu.Unlock()
	if !ended && f&shut == 0 {
		if _, nothing, _ := s.readSocket(room, false, false); !nothing {
			return
		}
		s.watcher.Arm()
	}
	var timeout <-chan time.Time
	if s.member.Needs()&peer.Withdrawal == 0 {
		timeout = time.After(s.patience())
	}
	if block && r.pause(f, timeout) {
		s.Apply(func(p *path.Stream) { p.Reader.Unsettled() })
	}
}

// readLoneMarker reads for a program that does not. What is plainly no marker stays in the
// socket, which the program may hand on.
func (s *stream) readLoneMarker() {
	for {
		var next [wire.MarkerSize]byte
		var n int
		in := sock.InputOf(s.lifeline)
		if in.Data { // otherwise a peek could take the socket's error
			n, _ = sock.PeekNow(s.lifeline, next[:])
		}
		s.mu.Lock()
		pr := &s.path.Reader
		pr.Glimpse(next[:n])
		step := pr.Next()
		var room []byte
		if pr.State() == path.Expecting && !pr.HasEnded() {
			room = pr.Spare()
		}
		s.mu.Unlock()
		if step == path.ReturnToken {
			s.returnToken()
			return
		}
		if room == nil {
			break
		}
		if in == (sock.Input{}) {
			return
		}
		if _, done, err := s.readSocket(room, false, false); err != nil {
			break
		} else if done {
			return
		}
	}
	s.member.NoMarker()
}

func (s *stream) closeRead() error {
	if s.rd.has(closed) {
		return net.ErrClosed
	}
	s.rd.raise(shut)
	return unwrapOp(s.lifeline.CloseRead())
}
