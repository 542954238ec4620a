package handshake

import (
	"context"
	"net"
	"slices"
	"sync"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// maxRefusals bounds the reasons kept for connections that may never come.
const maxRefusals = 1024

// Lobby is where announcements wait for their TCP connections. The zero value is
// empty and ready.
//
// A dial that is given up frees its port before the listener hears of it, so
// several announcements can name one connection, and they come in any order. A
// dialer holds its port until it has been answered or has left the door. So the
// connection belongs to the newest announcement whose answer got through.
type Lobby struct {
	mu       sync.Mutex
	waiting  map[fabric.Ends]*row
	refusals map[fabric.Ends]*reason.Error
}

// row holds the announcements of one connection, the oldest first. The lobby's
// lock guards it and its seats.
type row struct {
	ends  fabric.Ends
	seats []*seat
}

// seat is one announcement.
type seat struct {
	row  *row
	wake context.CancelFunc
	tcp  *net.TCPConn
}

// hand gives the connection to the newest announcement.
func (r *row) hand(tcp *net.TCPConn) {
	s := r.seats[len(r.seats)-1]
	s.tcp = tcp
	s.wake()
}

// Claim hands an accepted connection to the set-up that announced it, and
// reports whether there is one. If the set-up has ended, why is its reason.
func (l *Lobby) Claim(tcp *net.TCPConn) (claimed bool, why *reason.Error) {
	ends := sock.Ends(tcp)
	l.mu.Lock()
	defer l.mu.Unlock()
	r := l.waiting[ends]
	if r == nil {
		why = l.refusals[ends]
		delete(l.refusals, ends)
		return false, why
	}
	if wasReset(tcp) { // so the announcement may be of the port's next connection
		return false, errResetEarly
	}
	delete(l.waiting, ends)
	r.hand(tcp)
	return true, nil
}

var errResetEarly = reason.New(reason.SetupFailed, "the client reset the connection before it was accepted")

// enter seats an announcement. wake is called when its connection has come, or
// when a later announcement is confirmed.
func (l *Lobby) enter(ends fabric.Ends, wake context.CancelFunc) *seat {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiting == nil {
		l.waiting = map[fabric.Ends]*row{}
	}
	r := l.waiting[ends]
	if r == nil {
		r = &row{ends: ends}
		l.waiting[ends] = r
	}
	s := &seat{row: r, wake: wake}
	r.seats = append(r.seats, s)
	delete(l.refusals, ends)
	return s
}

// confirm notes that the dialer has got its answer, and turns out the
// announcements that came before.
func (l *Lobby) confirm(s *seat) {
	l.mu.Lock()
	defer l.mu.Unlock()
	earlier := max(0, slices.Index(s.row.seats, s))
	for _, stale := range s.row.seats[:earlier] {
		stale.wake()
	}
	s.row.seats = slices.Delete(s.row.seats, 0, earlier)
}

// leave gives up a seat, and returns its connection if that has come and no
// earlier announcement still waits for it. The last to leave keeps the reason for
// a connection that comes later.
func (l *Lobby) leave(s *seat, why error) *net.TCPConn {
	l.mu.Lock()
	defer l.mu.Unlock()
	r := s.row
	r.seats = slices.DeleteFunc(r.seats, func(other *seat) bool { return other == s })
	switch {
	case len(r.seats) > 0 && s.tcp != nil:
		r.hand(s.tcp)
		return nil
	case len(r.seats) == 0 && l.waiting[r.ends] == r:
		delete(l.waiting, r.ends)
		if l.refusals == nil || len(l.refusals) >= maxRefusals {
			l.refusals = map[fabric.Ends]*reason.Error{}
		}
		l.refusals[r.ends] = reason.Of(why)
	}
	return s.tcp
}
