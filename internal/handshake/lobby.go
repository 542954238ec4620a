package handshake

import (
	"context"
	"net"
	"sync"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// maxRefusals bounds the reasons kept for connections that may never come.
const maxRefusals = 1024

// Lobby is where announcements wait for their TCP connections. The zero value is
// empty and ready.
type Lobby struct {
	mu       sync.Mutex
	waiting  map[fabric.Ends]*seat
	refusals map[fabric.Ends]*reason.Error
}

// seat is one announcement. The lobby's lock guards it.
type seat struct {
	wake context.CancelFunc
	tcp  *net.TCPConn
}

// Claim hands an accepted connection to the set-up that announced it, and
// reports whether there is one. If the set-up has ended, why is its reason.
func (l *Lobby) Claim(tcp *net.TCPConn) (claimed bool, why *reason.Error) {
	ends := sock.Ends(tcp)
	l.mu.Lock()
	defer l.mu.Unlock()
	s := l.waiting[ends]
	if s == nil {
		why = l.refusals[ends]
		delete(l.refusals, ends)
		return false, why
	}
	delete(l.waiting, ends)
	s.tcp = tcp
	s.wake()
	return true, nil
}

// enter seats an announcement. wake is called when its connection has come, or
// when a later announcement takes the seat: a dial that was given up frees its
// port before the listener hears of it.
func (l *Lobby) enter(ends fabric.Ends, wake context.CancelFunc) *seat {
	l.mu.Lock()
	defer l.mu.Unlock()
	if earlier := l.waiting[ends]; earlier != nil {
		earlier.wake()
	}
	if l.waiting == nil {
		l.waiting = map[fabric.Ends]*seat{}
	}
	s := &seat{wake: wake}
	l.waiting[ends] = s
	delete(l.refusals, ends)
	return s
}

// leave gives up a seat, and returns its connection if that has come. Otherwise
// it keeps the reason for a connection that comes later.
func (l *Lobby) leave(ends fabric.Ends, s *seat, why error) *net.TCPConn {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.waiting[ends] == s {
		delete(l.waiting, ends)
		if l.refusals == nil || len(l.refusals) >= maxRefusals {
			l.refusals = map[fabric.Ends]*reason.Error{}
		}
		l.refusals[ends] = reason.Of(why)
	}
	return s.tcp
}
