// Package peer finds the process at the far end of a TCP connection, and leases the
// connection a link to it.
//
// A Peer is a session with another process, and a pool of links. A Member is one
// stream's part in that: its call, its marker steps, its lease, and its way back after
// it has lost one. docs/protocol.md has the messages in order.
package peer

import (
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
)

// Timing says how long peers and pages are kept, and how soon streams overflow and return.
type Timing struct {
	// Idle is how long a peer without streams, or a free link, is kept.
	Idle time.Duration
	// Retry is the longest pause between two tries of a path that is down.
	Retry time.Duration
	// Hold is how long a path that has failed must work before streams return to it.
	Hold time.Duration
	// Spacing is the least time between two returns after failures. It doubles, up
	// to four times, for as long as a path fails again within that time.
	Spacing time.Duration
	// Overflow is the period over which a writer at a full ring judges its reader.
	Overflow time.Duration
	// Trim is how long a ring keeps pages that it does not need.
	Trim time.Duration
}

// DefaultTiming has streams back within about 5 s of a repair, and returns to a path
// that keeps failing fewer than three times a minute. Overflow is several of a scheduler's time
// slices, so that a reader which is only waiting for a core is not taken for one that does not read.
var DefaultTiming = Timing{
	Idle: 2 * time.Second, Retry: 2 * time.Second, Hold: 2 * time.Second, Spacing: 21 * time.Second,
	Overflow: 20 * time.Millisecond, Trim: time.Second,
}

// Timing returns that of the stream's engine.
func (m *Member) Timing() *Timing { return &m.engine.Timing }

// Engine holds what the dials and listeners of a process share. Its fields are set
// before its first use.
//
// One lock guards the engine with all its doors, peers, members and leases. No byte of
// a stream passes under it. It comes before the locks of streams, sessions and the
// ledger. What may block or call back is left to the moment when it is released.
type Engine struct {
	Transports []link.Transport // the best first
	Ledger     *ledger.Ledger
	Timing     Timing
	// HandedOn has the Addr of each listener whose descriptor the program has given away. Even
	// this process's own dials there may be for another to accept.
	HandedOn sync.Map

	opening sync.Mutex // held while a lasting door is opened

	mu    sync.Mutex
	after []func()

	// Streams with links, and those of them that were idle when memory was last short.
	linked   table[*Member, activity]
	idle     []*Member
	lastLook time.Time
	reserved failure // of streams that are not busy, after links have been taken for others

	// As a client.
	peers     table[doorKey, *Peer]
	contacts  table[doorKey, *contact]
	comebacks table[doorKey, *comeback]
	// Hosts that have not answered the calls of busy streams.
	silentServers, silentClients Misses

	// As a server.
	accepted table[place, *Member]
	callable table[place, []*Member] // dialed ones that an acceptor may call for, by their own address
	callers  table[caller, *Peer]
	early    table[place, []*earlyCall]
	waiting  int // early calls
	lasting  table[doorKey, *Doors]
}

var errBubble = reason.New(reason.Unsupported, "the connection was made in a bubble of testing/synctest")

// WhyBare returns a reason if a connection that the caller makes now must be package net's own.
func WhyBare(s *settings.Settings) *reason.Error {
	switch {
	case s.Transports == transport.SetOf(transport.TCP):
		return reason.SwitchedOff
	case bubble.Inside():
		return errBubble
	}
	return nil
}

// place names a connection in a process that may have sockets in several networks.
type place struct {
	namespace sock.Namespace
	ends      wire.Ends
}

// later has f called when the lock is released.
func (e *Engine) later(f func()) { e.after = append(e.after, f) }

func (e *Engine) unlock() {
	after := e.after
	e.after = nil
	e.mu.Unlock()
	for _, f := range after {
		f()
	}
}

// do calls f under the lock.
func (e *Engine) do(f func()) {
	e.mu.Lock()
	defer e.unlock()
	f()
}

// in calls f under the lock after a while. A stopped timer may call it all the same.
func (e *Engine) in(d time.Duration, f func()) *time.Timer {
	return time.AfterFunc(d, func() { e.do(f) })
}

func stop(t *time.Timer) {
	if t != nil {
		t.Stop()
	}
}

// table is a map whose zero value works.
type table[K comparable, V any] map[K]V

func (t *table[K, V]) put(k K, v V) {
	if *t == nil {
		*t = table[K, V]{}
	}
	(*t)[k] = v
}

var (
	thisProcess = wire.ProcessID(rand.Uint32())
	lastCall    atomic.Uint32
)

func newCallID() wire.CallID {
	for {
		if id := lastCall.Add(1); id != 0 {
			return wire.CallID(id)
		}
	}
}

// patience is how many set-up timeouts a call waits for its connection to be accepted,
// and a link for its making.
const patience = 10
