package conn

import (
	"errors"
	"io"
	"net"

	"github.com/go-rdma/rdma/conn/internal/iocopy"
)

func (s *stream) readFrom(r io.Reader) (int64, error) {
	if v, ok := r.(*net.Buffers); ok {
		return s.writeBuffers(v)
	}
	return iocopy.ReadFrom(sender{s}, r)
}

func (s *stream) writeTo(w io.Writer) (int64, error) {
	_, ours := w.(*Conn)
	return iocopy.WriteTo(w, receiver{s}, ours)
}

// sender implements [iocopy.Sender].
type sender struct{ s *stream }

func (d sender) Lock()             { d.s.wr.enter() }
func (d sender) Unlock()           { d.s.wr.mu.Unlock() }
func (d sender) Block(call func()) { d.s.wr.block(call) }

func (d sender) Write(p []byte) (int, error) {
	defer d.s.publish()
	return d.s.fill(p)
}

func (d sender) Space() []byte {
	w := &d.s.wr
	if w.load() != 0 || !d.s.refreshCredit() {
		return nil
	}
	space := w.ring.Space().In(w.memory)
	return space[:min(len(space), 2*d.s.traits.Chunk)]
}

func (d sender) Commit(n int) {
	d.s.advance(n)
	d.s.publish()
}

// receiver implements [iocopy.Receiver].
type receiver struct{ s *stream }

func (r receiver) Read(p []byte) (int, error) { return r.s.read(p) }

func (r receiver) Lend(w io.Writer) (int, error) {
	s := r.s
	s.rd.mu.Lock()
	defer s.rd.mu.Unlock()
	data, err := s.awaitData()
	if errors.Is(err, errUseLifeline) {
		return 0, iocopy.ErrNoRing
	}
	if err != nil {
		return 0, err
	}
	n, err := w.Write(data[:min(len(data), 2*s.traits.Chunk)])
	s.consume(n)
	return n, err
}
