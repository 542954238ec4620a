// Package ledger is a process's record of its connections: which transport each
// has and why, the totals, and which transports are being drained.
package ledger

import (
	"maps"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
	"weak"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// Status describes one connection.
type Status struct {
	Transport transport.Kind
	Why       *reason.Error // nil unless Transport is TCP
	Device    string
	RingSize  settings.Size
	Moved     bool
	Stall     time.Duration
}

// Traffic counts the bytes that an application has read and written.
type Traffic struct{ Read, Written uint64 }

// Stream is an open connection that began on rings.
type Stream interface {
	Traffic() Traffic
	MoveToTCP(why *reason.Error)
}

// Ledger is the record. The zero value is empty and ready.
type Ledger struct {
	drained   [transport.Count]atomic.Bool
	observers atomic.Pointer[[]*observer] // replaced whole, under mu

	mu     sync.Mutex
	byEnds map[fabric.Ends]*Entry
	open   map[*Entry]struct{}
	doors  map[Door]*reason.Error
	totals Totals // of connections that are closed or have moved
}

// Process is the ledger of every connection that package rdmanet makes.
var Process = new(Ledger)

// Entry is one connection's line in the ledger. The ledger's lock guards it.
type Entry struct {
	ledger *Ledger
	ends   fabric.Ends
	// local is the connection's own address value. Wrappers pass it on, so it
	// tells this connection from a later one between the same ports, and the
	// entry is dropped when it is collected.
	local   weak.Pointer[net.TCPAddr]
	status  Status
	closed  bool
	stream  Stream
	counted Traffic // what the totals already hold
}

// Plain records a connection that runs on TCP from the start.
func (l *Ledger) Plain(c *net.TCPConn, why *reason.Error) {
	l.add(c, &Entry{status: Status{Why: why}})
	l.emit(Event{Kind: Opened, Local: c.LocalAddr(), Remote: c.RemoteAddr(), Status: Status{Why: why}})
}

// Open records a connection that starts on rings. Started must follow.
func (l *Ledger) Open(s Stream, lifeline *net.TCPConn, status Status) *Entry {
	e := l.add(lifeline, &Entry{status: status, stream: s})
	l.emit(e.event(Opened))
	return e
}

func (e *Entry) event(kind EventKind) Event {
	return Event{
		Kind: kind, Status: e.status,
		Local: net.TCPAddrFromAddrPort(e.ends.Local), Remote: net.TCPAddrFromAddrPort(e.ends.Remote),
	}
}

func (l *Ledger) add(c *net.TCPConn, e *Entry) *Entry {
	e.ledger, e.ends = l, sock.Ends(c)
	if local, ok := c.LocalAddr().(*net.TCPAddr); ok && local != nil {
		e.local = weak.Make(local)
		runtime.AddCleanup(local, (*Entry).forget, e)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	put(&l.byEnds, e.ends, e)
	l.totals.Transports[e.status.Transport].Opened++
	if why := e.status.Why; why != nil {
		put(&l.totals.Fallbacks, why.Code, l.totals.Fallbacks[why.Code]+1)
	}
	return e
}

func put[K comparable, V any](m *map[K]V, k K, v V) {
	if *m == nil {
		*m = map[K]V{}
	}
	(*m)[k] = v
}

func (e *Entry) forget() {
	e.ledger.mu.Lock()
	defer e.ledger.mu.Unlock()
	if e.ledger.byEnds[e.ends] == e {
		delete(e.ledger.byEnds, e.ends)
	}
}

// Started records that the stream is ready to be moved, and moves it if a drain
// began during its set-up.
func (e *Entry) Started() {
	l := e.ledger
	l.mu.Lock()
	put(&l.open, e, struct{}{})
	kind, stream := e.status.Transport, e.stream
	l.mu.Unlock()
	if why := l.Drained(kind); why != nil {
		stream.MoveToTCP(why)
	}
}

// Moved records that the connection now runs on TCP.
func (e *Entry) Moved(why *reason.Error, stall time.Duration) {
	l := e.ledger
	l.mu.Lock()
	e.count()
	e.status = Status{Why: why, Moved: true, Stall: stall}
	put(&l.totals.Moves, why.Code, l.totals.Moves[why.Code]+1)
	l.totals.Stall += stall
	l.totals.LongestStall = max(l.totals.LongestStall, stall)
	event := e.event(Moved)
	l.mu.Unlock()
	l.emit(event)
}

// Closed records that the application has closed the connection.
func (e *Entry) Closed() {
	e.ledger.mu.Lock()
	e.count()
	e.closed, e.stream = true, nil
	delete(e.ledger.open, e)
	event := e.event(Closed)
	e.ledger.mu.Unlock()
	e.ledger.emit(event)
}

// count adds the connection's latest traffic to the totals.
func (e *Entry) count() {
	if e.stream == nil {
		return
	}
	now, total := e.stream.Traffic(), &e.ledger.totals.Transports[e.status.Transport]
	total.Read += now.Read - e.counted.Read
	total.Written += now.Written - e.counted.Written
	e.counted = now
}

// Lookup finds a connection by its addresses. With exact set, or once the
// connection is closed, local must be the very value that it returns.
func (l *Ledger) Lookup(local, remote net.Addr, exact bool) (Status, bool) {
	ends := fabric.Ends{Local: sock.AddrPort(local), Remote: sock.AddrPort(remote)}
	l.mu.Lock()
	defer l.mu.Unlock()
	e := l.byEnds[ends]
	if e == nil || (exact || e.closed) && local != net.Addr(e.local.Value()) {
		return Status{}, false
	}
	return e.status, true
}

var errDrained = reason.New(reason.Drained, "this process has been told to keep off the transport")

// Drained returns a reason if new connections must not use the transport.
func (l *Ledger) Drained(kind transport.Kind) *reason.Error {
	if kind != transport.TCP && l.drained[kind].Load() {
		return errDrained
	}
	return nil
}

// Drain keeps new connections off a transport, starts to move the open ones, and
// returns their number.
func (l *Ledger) Drain(kind transport.Kind) int {
	l.drained[kind].Store(true)
	l.mu.Lock()
	defer l.mu.Unlock()
	n := 0
	for e := range l.open {
		if e.status.Transport == kind {
			e.stream.MoveToTCP(errDrained)
			n++
		}
	}
	return n
}

// Resume lets new connections use a transport again.
func (l *Ledger) Resume(kind transport.Kind) { l.drained[kind].Store(false) }

// Door names one door of one listener.
type Door struct {
	Listener  net.Addr
	Transport transport.Kind
}

// SetDoor records why a door is shut or, with nil, that it is open.
func (l *Ledger) SetDoor(d Door, shut *reason.Error) {
	l.mu.Lock()
	old := l.doors[d]
	if shut == nil {
		delete(l.doors, d)
	} else {
		put(&l.doors, d, shut)
	}
	l.mu.Unlock()
	status := Status{Transport: d.Transport, Why: shut}
	switch {
	case shut != nil && (old == nil || old.Code != shut.Code):
		l.emit(Event{Kind: DoorShut, Local: d.Listener, Status: status})
	case shut == nil && old != nil:
		l.emit(Event{Kind: DoorOpened, Local: d.Listener, Status: status})
	}
}

// DropDoor forgets the door of a listener that has closed.
func (l *Ledger) DropDoor(d Door) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.doors, d)
}

// Totals are the sums since the process began.
type Totals struct {
	Transports          [transport.Count]TransportTotals
	Fallbacks, Moves    map[reason.Code]uint64
	Stall, LongestStall time.Duration
	ShutDoors           map[Door]*reason.Error
}

// TransportTotals are the sums for one transport. Open and Traffic leave out
// plain TCP connections, which belong to package net alone.
type TransportTotals struct {
	Opened uint64
	Open   int
	Traffic
}

// Totals returns a copy of the sums.
func (l *Ledger) Totals() Totals {
	l.mu.Lock()
	defer l.mu.Unlock()
	for e := range l.open {
		e.count()
	}
	t := l.totals
	for e := range l.open {
		t.Transports[e.status.Transport].Open++
	}
	t.Fallbacks, t.Moves, t.ShutDoors = maps.Clone(t.Fallbacks), maps.Clone(t.Moves), maps.Clone(l.doors)
	return t
}
