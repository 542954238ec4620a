package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"sync"
	"syscall"
)

// groupDevice is what a group keeps on one device, until either goes.
type groupDevice struct {
	group   *Group
	context *Context
	limits  DeviceLimits
	events  *AsyncChannel
	domain  *ProtectionDomain // nil unless it is shared
	// anchor keeps the Context open between connections. It also spares a
	// listener from being the last ID, whose port stays taken until all that was
	// made from the Context is closed.
	anchor *ID

	mu      sync.Mutex
	pollers []*poller
	opened  int // queues so far, to spread them over the interrupts
}

// device returns the group's share of the device that id is bound to.
func (g *Group) device(id *ID) (*groupDevice, error) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.err != nil {
		return nil, g.err
	}
	context := id.Context()
	if d := g.devices[context]; d != nil {
		return d, nil
	}
	d := &groupDevice{group: g, context: context}
	if err := d.open(id.LocalAddr().Addr()); err != nil {
		_ = d.close()
		return nil, err
	}
	g.devices[context] = d
	go d.run()
	return d, nil
}

// forget lets go of a device that has been removed.
func (g *Group) forget(context *Context) {
	g.mu.Lock()
	d := g.devices[context]
	delete(g.devices, context)
	g.mu.Unlock()
	if d != nil {
		_ = d.close() // the kernel has freed what these calls fail to
	}
}

func (d *groupDevice) open(local netip.Addr) (err error) {
	if d.anchor, err = d.group.events.NewID(); err != nil {
		return err
	}
	// An address that names no device leaves the endpoints' IDs to hold it.
	_ = d.anchor.Bind(netip.AddrPortFrom(local, 0))
	if d.limits, err = d.context.Limits(); err != nil {
		return err
	}
	if c := d.group.config.Capacity; max(c.Sends, c.Receives) > d.limits.Requests || c.Sends+c.Receives > d.limits.CompletionEntries {
		return fmt.Errorf("verbs: a capacity of %+v; %s allows %d requests in a queue and %d in both: %w",
			c, d.context.Name(), d.limits.Requests, d.limits.CompletionEntries, syscall.EINVAL)
	}
	if d.group.config.SharedDomain {
		if d.domain, err = d.context.NewProtectionDomain(); err != nil {
			return err
		}
	}
	d.events, err = d.context.NewAsyncChannel()
	return err
}

func (d *groupDevice) close() (err error) {
	if d.events != nil {
		err = d.events.Close()
	}
	if d.domain != nil {
		err = errors.Join(err, d.domain.Close())
	}
	if d.anchor != nil {
		err = errors.Join(err, d.anchor.Close())
	}
	return err
}

// reserve returns a poller with a seat for one more endpoint.
func (d *groupDevice) reserve(place Place) (*poller, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := slices.IndexFunc(d.pollers, func(p *poller) bool {
		return p.index == place.Queue && p.seated < p.room && !p.broken.Load()
	})
	if i < 0 {
		// Devices round a queue pair's capacity up, as far as twice.
		c := d.group.config.Capacity
		each := min(2*(c.Sends+c.Receives), d.limits.CompletionEntries)
		p := newPoller(d, place.Queue, max(min(place.Room, d.limits.CompletionEntries/each), 1))
		if err := p.start(p.room*each, d.opened%d.context.CompletionVectors(), place.CPUs); err != nil {
			return nil, err
		}
		i, d.pollers = len(d.pollers), append(d.pollers, p)
		d.opened++
	}
	d.pollers[i].seated++
	return d.pollers[i], nil
}

// vacate undoes reserve, and reports whether the poller is left without work.
func (d *groupDevice) vacate(p *poller) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if p.seated--; p.seated > 0 {
		return false
	}
	d.pollers = slices.DeleteFunc(d.pollers, func(other *poller) bool { return other == p })
	return true
}

func (d *groupDevice) run() {
	for {
		e, err := d.events.Next()
		if err != nil {
			return // closed, or the device is gone, which every ID hears of
		}
		d.mu.Lock()
		pollers := slices.Clone(d.pollers)
		d.mu.Unlock()
		for _, p := range pollers {
			d.handle(p, e)
		}
	}
}

// handle ignores ports that go down. An idle connection outlives a flap, and a
// busy one finds out from its own requests.
func (d *groupDevice) handle(p *poller, e AsyncEvent) {
	why := fmt.Errorf("verbs: %s reported: %v: %w", d.context.Name(), e.Type, syscall.ECONNABORTED)
	if e.Type == AsyncDeviceFatal || e.Type == AsyncCompletionQueueError && e.CompletionQueue == p.queue {
		p.fail(why)
	}
	if e.QueuePair == nil {
		return
	}
	endpoint := p.endpoint(e.QueuePair.Number())
	if endpoint == nil || endpoint.pair != e.QueuePair {
		return
	}
	switch e.Type {
	case AsyncQueuePairFatal, AsyncInvalidRequest, AsyncAccessError:
		endpoint.fail(why)
	case AsyncFirstPacket:
		_ = endpoint.id.NotifyEstablished() // fails if the confirmation has come after all
	}
}
