package provider

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// owner hears about an ID, on the manager's goroutine. It may still hear
// shortly after it has closed the ID.
type owner interface {
	handle(e verbs.Event)
	// fail says that no event will come any more.
	fail(err error)
}

// manager reads the one event channel that a provider's IDs share.
type manager struct {
	provider *Provider
	channel  *verbs.EventChannel
	holds    int // one for each ID and each call that makes IDs; under provider.mu

	mu     sync.Mutex
	owners map[*verbs.ID]owner
	err    error // why the channel cannot be read
}

// holdManager returns the manager, which stays open until release.
func (p *Provider) holdManager(allowed []string) (*manager, error) {
	if err := p.survey.check(allowed); err != nil {
		return nil, err
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.manager == nil {
		channel, err := verbs.NewEventChannel()
		if err != nil {
			why := explain("opening the connection manager", err, reason.NoDevice)
			p.survey.overrule(why)
			return nil, why
		}
		p.manager = &manager{provider: p, channel: channel, owners: make(map[*verbs.ID]owner)}
		go p.manager.run()
	}
	p.manager.holds++
	return p.manager, nil
}

// hold adds to a hold that the caller knows of.
func (m *manager) hold() {
	m.provider.mu.Lock()
	defer m.provider.mu.Unlock()
	m.holds++
}

func (m *manager) release() {
	p := m.provider
	p.mu.Lock()
	m.holds--
	last := m.holds == 0
	if last && p.manager == m {
		p.manager = nil
	}
	p.mu.Unlock()
	if last {
		_ = m.channel.Close()
	}
}

// newID makes an ID. Its events are dropped until it is given an owner.
func (m *manager) newID() (*verbs.ID, error) {
	id, err := m.channel.NewID()
	if err != nil {
		return nil, explain("making a connection identifier", err, reason.SetupFailed)
	}
	m.hold()
	return id, nil
}

func (m *manager) own(id *verbs.ID, o owner) {
	m.mu.Lock()
	m.owners[id] = o
	err := m.err
	m.mu.Unlock()
	if err != nil {
		o.fail(err)
	}
}

// closeID closes an ID and gives up its hold.
func (m *manager) closeID(id *verbs.ID) {
	m.mu.Lock()
	delete(m.owners, id)
	m.mu.Unlock()
	_ = id.Close() // fails if the device is gone, and then nothing is left to do
	m.release()
}

func (m *manager) run() {
	for {
		e, err := m.channel.Next()
		if errors.Is(err, verbs.ErrClosed) {
			return
		}
		if err != nil {
			m.abandon(explain("reading the connection manager's events", err, reason.PathFailed))
			return
		}
		m.dispatch(e)
	}
}

func (m *manager) dispatch(e verbs.Event) {
	concerned := e.ID
	switch e.Type {
	case verbs.EventConnectRequest:
		concerned = e.Listener
	case verbs.EventDeviceRemoval:
		m.provider.survey.expire()
	}
	m.mu.Lock()
	o := m.owners[concerned]
	m.mu.Unlock()
	if o != nil {
		o.handle(e)
	} else if e.Type == verbs.EventConnectRequest {
		turnAway(e.ID, reason.Busy)
	}
}

// abandon fails all owners, and leaves later IDs to a new manager.
func (m *manager) abandon(err error) {
	p := m.provider
	p.mu.Lock()
	if p.manager == m {
		p.manager = nil
	}
	p.mu.Unlock()

	m.mu.Lock()
	m.err = err
	owners := slices.Collect(maps.Values(m.owners))
	m.mu.Unlock()
	for _, o := range owners {
		o.fail(err)
	}
}
