package conn

import (
	"net"

	"github.com/go-rdma/rdma/conn/internal/iocopy"
	"github.com/go-rdma/rdma/internal/path"
	"github.com/go-rdma/rdma/internal/sock"
)

// The path state has to see the opening of each direction, so no copy may splice sooner.
const _ = uint(iocopy.SpliceAfter - path.MaxOpening)

func (r receiver) OnSocket() bool { return !r.s.rd.onRing.Load() }

// FillPipe holds mu around each splice, so that no marker comes to be expected among the
// bytes that it takes.
func (r receiver) FillPipe(p *sock.Pipe, limit int) error {
	s := r.s
	if s.rd.has(closed) {
		return net.ErrClosed
	}
	s.rd.turn.Lock()
	defer s.leaveReader()
	if ring, _, err := s.next(nil, true); ring != nil || err != nil || s.rd.has(hasAhead) {
		return err
	}
	err := p.Fill(s.lifeline, func(move func(int) int) {
		s.mu.Lock()
		defer s.mu.Unlock()
		if pr := &s.path.Reader; pr.Next() == path.ReadDirect {
			pr.Spliced(move(min(limit, pr.Direct())))
		}
	})
	if err != nil {
		return s.lifelineEnded(err)
	}
	s.count(&s.rd.half, p.Len())
	return nil
}

func (d sender) OnSocket() bool { return !d.s.wr.onRing.Load() }

func (d sender) WritePipe(p *sock.Pipe) (total int, err error) {
	s, w := d.s, &d.s.wr
	w.enter()
	defer s.leaveWriter()
	defer s.secure()
	for p.Len() > 0 && err == nil {
		var n int
		if w.lease == nil && w.grace == 0 {
			n, err = s.spliceLifeline(p)
		} else {
			var rest []byte
			if rest, err = p.Take(); err == nil {
				n, err = s.fill(rest)
			}
		}
		total += n
	}
	return total, err
}

// spliceLifeline is writeLifeline for the bytes in a pipe.
func (s *stream) spliceLifeline(p *sock.Pipe) (int, error) {
	prefix, payload, err := s.beginSend(p.Len())
	if err != nil {
		return 0, err
	}
	sent, err := s.send(func() (_ int64, err error) {
		var before, spliced int
		if len(prefix) > 0 {
			before, err = s.lifeline.Write(prefix)
		}
		if payload > 0 && err == nil {
			spliced, err = p.Flush(s.lifeline, payload)
		}
		return int64(before + spliced), err
	})
	return s.endSend(sent, nil), err
}

// otherConn is the destination of a WriteTo, whose errors name its own addresses.
type otherConn struct {
	sender
	c *Conn
}

func (o otherConn) WritePipe(p *sock.Pipe) (int, error) {
	n, err := o.sender.WritePipe(p)
	return n, o.c.wrap("readfrom", err)
}
