package listener

import (
	"sync"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
)

// The pause before a shut door is tried again doubles between these bounds.
const (
	minRetry = 250 * time.Millisecond
	maxRetry = 4 * time.Second
)

// door keeps one fabric's door open for as long as the listener is.
type door struct {
	listener *Listener
	fabric   fabric.Fabric
	binding  fabric.Binding

	opening sync.Mutex // held across Open, so that close finds what it opens
	open    fabric.Door

	mu   sync.Mutex
	shut *reason.Error
}

func (l *Listener) openDoors() {
	binding, err := sock.Binding(l.tcp)
	for _, f := range l.config.Fabrics {
		if !l.config.Settings.Transports.Has(f.Transport()) {
			continue
		}
		d := &door{listener: l, fabric: f, binding: binding}
		l.doors = append(l.doors, d)
		if err != nil {
			d.setShut(reason.Of(err))
		} else {
			defer func(open fabric.Door) { go d.keep(open) }(d.tryOpen())
		}
	}
}

// tryOpen returns the door, or nil if it is shut.
func (d *door) tryOpen() fabric.Door {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.listener.closed() {
		return nil
	}
	open, err := d.fabric.Open(d.binding, d.listener.config.Settings)
	if err != nil {
		d.setShut(reason.Of(err))
		return nil
	}
	d.open = open
	d.setShut(nil)
	return open
}

func (d *door) keep(open fabric.Door) {
	for pause := minRetry; ; pause = min(2*pause, maxRetry) {
		if open != nil {
			d.lose(d.serve(open))
			pause = minRetry
		}
		if why := d.whyShut(); why != nil && (why.Code == reason.Unsupported || why.Code == reason.StaticBuild) {
			return
		}
		select {
		case <-d.listener.ctx.Done():
			return
		case <-time.After(pause):
			open = d.tryOpen()
		}
	}
}

func (d *door) serve(open fabric.Door) error {
	for {
		s, err := open.Accept()
		if err != nil {
			return err
		}
		d.listener.admit(s, d.fabric.Transport())
	}
}

// lose lets go of a door that has failed.
func (d *door) lose(err error) {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.open != nil {
		d.open.Close()
		d.open = nil
		d.setShut(reason.Of(err))
	}
}

// close shuts the door for good, once the listener is closed.
func (d *door) close() {
	d.opening.Lock()
	defer d.opening.Unlock()
	if d.open != nil {
		d.open.Close()
		d.open = nil
	}
	d.listener.config.Ledger.DropDoor(d.name())
}

func (d *door) name() ledger.Door {
	return ledger.Door{Listener: d.listener.Addr(), Transport: d.fabric.Transport()}
}

func (d *door) setShut(why *reason.Error) {
	d.mu.Lock()
	d.shut = why
	d.mu.Unlock()
	d.listener.config.Ledger.SetDoor(d.name(), why)
}

func (d *door) whyShut() *reason.Error {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.shut
}
