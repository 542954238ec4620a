package verbs

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"syscall"
	"time"
)

// GroupConfig describes a group. The zero value works.
type GroupConfig struct {
	// Capacity is that of each endpoint. Sends and Receives are 64 if zero.
	Capacity Capacity
	// Polling makes pollers spin instead of blocking until an interrupt. Each
	// completion queue then keeps a processor busy.
	Polling bool
	// Placement puts endpoints on completion queues. Nil gives each a separate
	// one. See [SharedQueues] and [NearDevice].
	Placement Placement
	// SharedDomain puts the endpoints on a device in one protection domain, so
	// that a region serves them all, and any peer can use any remote key.
	// Otherwise each has its own.
	SharedDomain bool
	// TypeOfService, unless zero, is as in [ID.SetTypeOfService].
	TypeOfService uint8
	// AckTimeout, unless zero, is as in [ID.SetAckTimeout].
	AckTimeout time.Duration
}

const defaultRequests = 64

// Group makes endpoints. It owns their completion queues, has a goroutine poll
// each, and handles the events of the connection manager and of the devices.
type Group struct {
	config GroupConfig
	events *EventChannel

	mu      sync.Mutex
	err     error // set once closed or lost
	members map[*ID]member
	devices map[*Context]*groupDevice
}

// member is what an ID of a group belongs to.
type member interface {
	// handle runs on the group's goroutine.
	handle(e Event)
	// fail says that no event will come any more.
	fail(err error)
	Close() error
}

// NewGroup makes a group. It fails as [Probe] does.
func NewGroup(config GroupConfig) (*Group, error) {
	c := &config.Capacity
	if !fitsInt32(c.Sends, c.Receives, c.Inline) {
		return nil, fmt.Errorf("verbs: a capacity of %+v; want counts from 0 to the device's limits: %w", *c, syscall.EINVAL)
	}
	c.Sends, c.Receives = cmp.Or(c.Sends, defaultRequests), cmp.Or(c.Receives, defaultRequests)
	events, err := NewEventChannel()
	if err != nil {
		return nil, err
	}
	g := &Group{config: config, events: events, members: make(map[*ID]member), devices: make(map[*Context]*groupDevice)}
	go g.run()
	return g, nil
}

func (g *Group) run() {
	for {
		e, err := g.events.Next()
		if err != nil {
			for _, m := range g.stop(err) {
				m.fail(err)
			}
			return
		}
		g.mu.Lock()
		m := g.members[cmp.Or(e.Listener, e.ID)]
		g.mu.Unlock()
		switch {
		case m != nil:
			m.handle(e)
		case e.Type == EventConnectRequest:
			_ = e.ID.Close() // which rejects it
		}
		if e.Type == EventDeviceRemoval {
			g.forget(e.ID.Context())
		}
	}
}

// join directs an ID's events to m. If it fails, it closes the ID.
func (g *Group) join(id *ID, m member) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.err != nil {
		_ = id.Close()
		return g.err
	}
	g.members[id] = m
	return nil
}

// leave closes an ID.
func (g *Group) leave(id *ID) error {
	g.mu.Lock()
	delete(g.members, id)
	g.mu.Unlock()
	return id.Close()
}

// stop refuses new members and returns the present ones.
func (g *Group) stop(err error) []member {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.err = cmp.Or(g.err, err)
	return slices.Collect(maps.Values(g.members))
}

// tune applies the group's settings to an ID.
func (g *Group) tune(id *ID) error {
	if tos := g.config.TypeOfService; tos != 0 {
		if err := id.SetTypeOfService(tos); err != nil {
			return err
		}
	}
	if timeout := g.config.AckTimeout; timeout != 0 {
		return id.SetAckTimeout(timeout)
	}
	return nil
}

// Close closes the group's listeners and endpoints. Their regions are still the
// program's to close.
func (g *Group) Close() error {
	var err error
	for _, m := range g.stop(ErrClosed) {
		err = errors.Join(err, m.Close())
	}
	g.mu.Lock()
	devices := slices.Collect(maps.Values(g.devices))
	g.mu.Unlock()
	for _, d := range devices {
		err = errors.Join(err, d.close())
	}
	return errors.Join(err, g.events.Close())
}
