package conn

import (
	"cmp"
	"io"
	"net"
	"runtime"

	"github.com/go-rdma/rdma/conn/internal/iocopy"
	"github.com/go-rdma/rdma/internal/path"
)

func (s *stream) readFrom(r io.Reader) (int64, error) {
	if v, ok := r.(*net.Buffers); ok {
		return s.writeBuffers(v)
	}
	defer func() {
		s.wr.enter()
		s.secure()
		s.leaveWriter()
	}()
	inner := r
	if limited, ok := r.(*io.LimitedReader); ok {
		inner = limited.R
	}
	if c, ok := inner.(*Conn); ok {
		defer runtime.KeepAlive(c)
		return iocopy.ReadFrom(sender{s}, r, receiver{c.s})
	}
	return iocopy.ReadFrom(sender{s}, r, nil)
}

func (s *stream) writeTo(w io.Writer) (int64, error) {
	if c, ok := w.(*Conn); ok {
		return iocopy.WriteTo(w, receiver{s}, otherConn{sender{c.s}, c})
	}
	return iocopy.WriteTo(w, receiver{s}, nil)
}

// sender implements [iocopy.Sender]. The copy as a whole waits for its bytes to be safe,
// so that the wire stays full meanwhile.
type sender struct{ s *stream }

func (d sender) Lock()             { d.s.wr.enter() }
func (d sender) Unlock()           { d.s.leaveWriter() }
func (d sender) Block(call func()) { d.s.block(call) }

func (d sender) Write(p []byte) (int, error) {
	n, err := d.s.fill(p)
	if d.s.wr.lease != nil {
		d.s.publish()
	}
	if d.s.wr.owes {
		d.s.secure()
	}
	return n, err
}

func (d sender) Space() []byte {
	w := &d.s.wr
	if w.lease == nil || w.load() != 0 || !d.s.refreshCredit() {
		return nil
	}
	d.s.rewindIfEmpty()
	space := w.ring.Space().In(w.link.memory)
	return space[:min(len(space), 2*w.link.chunk)]
}

func (d sender) Commit(n int) {
	d.s.advance(n)
	d.s.publish()
}

func (d sender) SendFile(file io.Reader, limit int64) (n int, done bool, err error) {
	s := d.s
	s.mu.Lock()
	// Its first bytes have to be known, for a call that comes later.
	bare := s.path.Writer.State() == path.Bare && s.path.Writer.Offset() >= path.MaxOpening
	s.mu.Unlock()
	if !bare {
		return 0, false, nil
	}
	prefix, payload, err := s.beginSend(int(min(limit, path.MaxSend)))
	if err != nil {
		return 0, false, nil //nolint:nilerr // the other way finds the end of the file, or the same error
	}
	if len(prefix) > 0 { // a record needs the length, which only reading can tell
		return s.endSend(0, nil), false, nil
	}
	n, err = s.send(func() (int64, error) { return s.lifeline.ReadFrom(&io.LimitedReader{R: file, N: int64(payload)}) })
	if n = s.endSend(n, nil); n < payload && err == nil {
		err = io.EOF
	}
	return n, true, err
}

// receiver implements [iocopy.Receiver].
type receiver struct{ s *stream }

func (r receiver) Read(p []byte) (int, error) { return r.s.read(p) }

// Lend gives up the turn while w writes, which may take long. So the next reader waits in
// [stream.next], where its deadline and Close reach it.
func (r receiver) Lend(w io.Writer) (int, error) {
	s := r.s
	data, err := s.lendRing()
	if err != nil {
		return 0, err
	}
	defer s.takeRingBack()
	if s.rd.has(closed) { // Close may have seen nothing lent
		return 0, net.ErrClosed
	}
	n, err := w.Write(data)
	s.consume(n)
	return n, err
}

// lendRing waits for bytes in the ring, and keeps all other readers and the chores off it.
func (s *stream) lendRing() ([]byte, error) {
	r := &s.rd
	r.turn.Lock()
	defer s.leaveReader()
	data, _, err := s.next(nil, true)
	if data == nil {
		return nil, cmp.Or(err, iocopy.ErrNoRing)
	}
	r.lent.Store(r.lease)
	r.raise(lending)
	return data[:min(len(data), 2*r.link.chunk)], nil
}

func (s *stream) takeRingBack() {
	r := &s.rd
	r.lent.Store(nil)
	r.lower(lending)
	r.wake()
	s.doReadersChores()
}

// endLending stops the link of a closed stream whose ring a stalled writer still holds.
// The peer would otherwise wait for a release.
func (s *stream) endLending() {
	if l := s.rd.lent.Load(); l != nil {
		l.Fail(net.ErrClosed, false)
	}
}
