package peer

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/route"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/transport"
)

// Listener is what doors need of the TCP listener that they stand beside.
type Listener interface {
	Addr() net.Addr
	// TakeEarly takes connections from the kernel although no Accept waits, for as long
	// as wanted says that a dial cannot go on without that.
	TakeEarly(wanted func() bool)
}

// Doors are those of one listener. Or they are a lasting door, which stands for no
// listener: there peers join links, and make a lost session again.
type Doors struct {
	engine   *Engine
	settings *settings.Settings
	listener Listener // nil for a lasting door
	doors    []*door
	ctx      context.Context // ends when they are shut
	shut     context.CancelFunc

	hints  hints
	peers  table[*Peer, struct{}]
	closed bool

	urgent int  // early calls that cannot go on until their connections are taken
	taking bool // a goroutine takes connections for them
	retake bool // another has come since it began

	key   doorKey // of a lasting door
	holds int     // the same: by peers, and by streams that have had a link
}

// Listen opens the doors that can open now. Start or Close follows.
func (e *Engine) Listen(tcp *net.TCPListener, l Listener, s *settings.Settings) *Doors {
	d := e.newDoors(l, s)
	binding, err := sock.BindingOf(tcp)
	for _, t := range e.Transports {
		if !s.Transports.Has(t.Kind()) {
			continue
		}
		door := &door{doors: d, transport: t, binding: binding, barred: err != nil}
		if d.doors = append(d.doors, door); door.barred {
			door.whyShut.Store(reason.Of(err))
		} else {
			door.tryOpen()
		}
	}
	return d
}

// Taken reports whether a door is shut because something else has its port.
func (d *Doors) Taken() bool {
	return slices.ContainsFunc(d.doors, func(door *door) bool {
		why := door.whyShut.Load()
		return why != nil && errors.Is(why, syscall.EADDRINUSE)
	})
}

// Start serves the open doors. It reports the others, and keeps trying them.
func (d *Doors) Start() {
	for _, door := range d.doors {
		if door.report(); !door.barred {
			go door.keep(door.open)
		}
	}
}

func (e *Engine) newDoors(l Listener, s *settings.Settings) *Doors {
	d := &Doors{engine: e, settings: s, listener: l}
	d.ctx, d.shut = context.WithCancel(context.Background())
	return d
}

// lastingDoors returns the lasting door on an address, held once.
func (e *Engine) lastingDoors(t link.Transport, local netip.Addr, s *settings.Settings) (d *Doors, err error) {
	e.opening.Lock()
	defer e.opening.Unlock()
	key := keyOf(t, link.Address{Source: local}, s)
	if e.do(func() { d = e.lasting[key].hold() }); d != nil {
		return d, nil
	}
	d = e.newDoors(nil, s)
	only := &door{doors: d, transport: t, binding: sock.Binding{Addr: netip.AddrPortFrom(local, 0), OnFabric: true}}
	open := only.tryOpen()
	if open == nil {
		d.shut()
		return nil, only.whyShut.Load()
	}
	only.binding.Addr = netip.AddrPortFrom(local, open.Port()) // where it opens again after a device has been away
	d.doors, d.key = []*door{only}, key
	e.do(func() { e.lasting.put(key, d.hold()) })
	go only.keep(open)
	return d, nil
}

// hold, release and port are for a lasting door, which may be nil.
func (d *Doors) hold() *Doors {
	if d != nil {
		d.holds++
	}
	return d
}

func (d *Doors) release() {
	if d == nil {
		return
	}
	if d.holds--; d.holds == 0 {
		delete(d.engine.lasting, d.key)
		d.close()
	}
}

func (d *Doors) port() uint16 {
	if d == nil {
		return 0
	}
	return d.doors[0].binding.Addr.Port()
}

// Close frees the doors. Sessions last while they have streams.
func (d *Doors) Close() { d.engine.do(d.close) }

func (d *Doors) close() {
	d.closed = true
	d.engine.dropEarly(func(c *earlyCall) bool { return c.doors == d }, reason.NotSeen)
	for p := range d.peers {
		if p.users == 0 {
			p.lookIn(0)
		}
	}
	d.shutIfDone()
}

// shutIfDone keeps the hints of a closed listener only while a connection that it has
// accepted waits for one, and its doors only while that may need a first session.
func (d *Doors) shutIfDone() {
	if !d.closed {
		return
	}
	if !slices.ContainsFunc(d.hints.undecided, func(m *Member) bool { return !m.decided }) {
		d.hints.drop(func(*hint) bool { return true })
		d.hints.undecided = nil
	}
	if d.ctx.Err() != nil || slices.ContainsFunc(d.hints.open, func(h *hint) bool { return h.peer == nil }) {
		return
	}
	d.shut()
	for _, door := range d.doors {
		d.engine.later(door.close)
	}
}

var errPlainClient = reason.New(reason.PlainPeer, "the client announced no faster transport")

// whyPlain blames the door that the client would have used if that is shut, then the
// way by which the connection came, and otherwise the client.
func (d *Doors) whyPlain(tcp *net.TCPConn) *reason.Error {
	ends := sock.Ends(tcp)
	local := ends.Remote.Addr().IsLoopback() || ends.Remote.Addr() == ends.Local.Addr()
	for _, door := range d.doors {
		kind := door.transport.Kind()
		if !local && kind == transport.SharedMemory {
			continue
		}
		why := door.whyShut.Load()
		if why == nil {
			why = d.engine.Ledger.Drained(kind)
		}
		if why == nil && !local {
			why = route.ExplainArrival(tcp, d.settings)
		}
		if why == nil {
			why = errPlainClient
		}
		return why
	}
	return reason.SwitchedOff
}

// The pause before a shut door is tried again doubles between these bounds.
const (
	minReopen = 250 * time.Millisecond
	maxReopen = 4 * time.Second
)

// door keeps one transport's door open.
type door struct {
	doors     *Doors
	transport link.Transport
	binding   sock.Binding
	barred    bool // by an option of the listener's socket
	whyShut   atomic.Pointer[reason.Error]

	opening sync.Mutex // held across Listen, so that close finds what it opens
	open    link.Door
}

// tryOpen returns the door, or nil if it is shut.
func (d *door) tryOpen() link.Door {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.doors.ctx.Err() != nil {
		return nil
	}
	open, err := d.transport.Listen(d.binding, d.doors.settings)
	if err != nil {
		d.whyShut.Store(reason.Of(err))
		return nil
	}
	d.open = open
	d.whyShut.Store(nil)
	return open
}

func (d *door) keep(open link.Door) {
	for pause := minReopen; ; pause = min(2*pause, maxReopen) {
		if open != nil {
			d.lose(d.serve(open))
			d.report()
			pause = minReopen
		}
		if why := d.whyShut.Load(); why != nil && (why.Code == reason.Unsupported || why.Code == reason.StaticBuild) {
			return
		}
		select {
		case <-d.doors.ctx.Done():
			return
		case <-time.After(pause):
			open = d.tryOpen()
			d.report()
		}
	}
}

func (d *door) serve(open link.Door) error {
	for {
		r, err := open.Accept()
		if err != nil {
			return err
		}
		d.doors.onRequest(d.transport, r)
	}
}

// lose lets go of a door that has failed.
func (d *door) lose(err error) {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.open != nil {
		d.open.Close()
		d.open = nil
		d.whyShut.Store(reason.Of(err))
	}
}

func (d *door) close() {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.open != nil {
		d.open.Close()
		d.open = nil
	}
	if d.doors.listener != nil {
		d.doors.engine.Ledger.DropDoor(d.name())
	}
}

func (d *door) name() ledger.Door {
	return ledger.Door{Listener: d.doors.listener.Addr(), Transport: d.transport.Kind()}
}

// report tells the ledger whether a listener's door is shut.
func (d *door) report() {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.doors.listener != nil && d.doors.ctx.Err() == nil {
		d.doors.engine.Ledger.SetDoor(d.name(), d.whyShut.Load())
	}
}
