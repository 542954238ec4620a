package iocopy

import (
	"io"
	"math"
	"net"
	"syscall"

	"github.com/go-rdma/rdma/internal/sock"
)

// SpliceAfter is how many bytes a copy moves through memory before it splices. A pipe
// costs four system calls, which is more than a copy of one buffer makes.
const SpliceAfter = pieceSize

// Source is what a copy can splice from.
type Source interface {
	// OnSocket reports whether the last bytes came from a socket, and not from a ring.
	OnSocket() bool
	// FillPipe waits for up to limit bytes, and moves them into an empty pipe. It leaves
	// that empty if the next bytes come only by Read.
	FillPipe(p *sock.Pipe, limit int) error
}

// Sink is what a copy can splice to.
type Sink interface {
	// OnSocket reports whether the last bytes went to a descriptor, and not to a ring.
	OnSocket() bool
	// WritePipe writes all that the pipe holds, as one Write would.
	WritePipe(p *sock.Pipe) (int, error)
}

// splicer moves those pieces of a copy that need not pass through memory. Without a
// source or a sink it moves none.
type splicer struct {
	from  Source
	to    Sink
	limit *int64 // goes down by what is written, as on TCP
	pipe  *sock.Pipe
}

// step tries to splice the next piece of a copy that has moved total bytes, and reports
// whether it has. The pipe is empty afterwards, unless the copy has failed.
func (s *splicer) step(total int64) (n int, done bool, err error) {
	if s.from == nil || s.to == nil || total < SpliceAfter || *s.limit <= 0 || !s.from.OnSocket() || !s.to.OnSocket() {
		return 0, false, nil
	}
	if s.pipe == nil {
		if s.pipe, _ = sock.NewPipe(); s.pipe == nil {
			s.from = nil // the copy needs no descriptor
			return 0, false, nil
		}
	}
	if err := s.from.FillPipe(s.pipe, int(min(*s.limit, math.MaxInt32))); s.pipe.Len() == 0 {
		return 0, err != nil, err
	}
	n, err = s.to.WritePipe(s.pipe)
	*s.limit -= int64(n)
	return n, true, err
}

func (s *splicer) close() {
	if s.pipe != nil {
		s.pipe.Close()
	}
}

type socketConn interface {
	net.Conn
	syscall.Conn
}

// socket is a stream socket of package net, as a Source or a Sink.
type socket struct{ socketConn }

func (socket) OnSocket() bool { return true }

func (s socket) FillPipe(p *sock.Pipe, limit int) error {
	return p.Fill(s, func(move func(int) int) { move(limit) })
}

func (s socket) WritePipe(p *sock.Pipe) (int, error) {
	n, err := p.Flush(s, p.Len())
	if err != nil {
		err = &net.OpError{Op: "readfrom", Net: s.LocalAddr().Network(), Source: s.LocalAddr(), Addr: s.RemoteAddr(), Err: err}
	}
	return n, err
}

type fileConn interface {
	io.Writer
	syscall.Conn
}

// fileSink is a file or a pipe of package os.
type fileSink struct{ fileConn }

func (fileSink) OnSocket() bool { return true }

// WritePipe leaves what splice has refused to Write, which takes it or fails in the
// file's own words.
func (f fileSink) WritePipe(p *sock.Pipe) (int, error) {
	n, err := p.Flush(f, p.Len())
	if err == nil {
		return n, nil
	}
	rest, err := p.Take()
	if err != nil {
		return n, err
	}
	written, err := f.Write(rest)
	return n + written, err
}
