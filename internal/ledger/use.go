package ledger

import (
	"net"

	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
)

// Use says what a process has that an operator may ask about. Bare connections, and listeners
// that have only those, do not count.
type Use struct{ Connections, Listeners, Drained bool }

// Follow has changed called with the use, now and whenever it changes. That happens under the
// ledger's lock, so the calls come in order.
func (l *Ledger) Follow(changed func(Use)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.useChanged = changed
	changed(l.use)
}

func (l *Ledger) noteUse() {
	old := l.use
	l.use = Use{
		Connections: len(l.open) > 0, Listeners: len(l.listeners) > 0,
		Drained: l.drained[transport.SharedMemory].Load() || l.drained[transport.RDMA].Load(),
	}
	if l.use != old && l.useChanged != nil {
		l.useChanged(l.use)
	}
}

// Listener is an open listener.
type Listener struct {
	Addr net.Addr
	// Doors has the transport of each door, open or shut, by its number.
	Doors []transport.Kind
}

// AddListener records a listener until DropListener.
func (l *Ledger) AddListener(listener *Listener) {
	l.mu.Lock()
	defer l.mu.Unlock()
	put(&l.listeners, listener, struct{}{})
	l.noteUse()
}

// DropListener forgets a listener that has closed.
func (l *Ledger) DropListener(listener *Listener) {
	l.mu.Lock()
	defer l.mu.Unlock()
	delete(l.listeners, listener)
	l.noteUse()
}

// Listeners returns the open listeners, in no order.
func (l *Ledger) Listeners() []Listener {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := make([]Listener, 0, len(l.listeners))
	for listener := range l.listeners {
		all = append(all, *listener)
	}
	return all
}

// Connection is an open connection at one moment.
type Connection struct {
	wire.Ends
	Status // zero until its path is first reported
	Ways
	Switches int // of its transport
}

// Connections returns the open connections, in no order. It waits for none that is in doubt.
func (l *Ledger) Connections() []Connection {
	l.mu.Lock()
	defer l.mu.Unlock()
	all := make([]Connection, 0, len(l.open))
	for e := range l.open {
		all = append(all, Connection{Ends: e.ends, Status: e.status, Ways: e.stream.Traffic(), Switches: e.switches})
	}
	return all
}
