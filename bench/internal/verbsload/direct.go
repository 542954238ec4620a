package verbsload

import (
	"context"
	"fmt"
	"net/netip"
	"time"

	"github.com/go-rdma/rdma/verbs"
)

// Direct works as perftest does: each caller spins on a completion queue of its own.
var Direct = Way{name: "verbs", open: func() (connector, error) {
	events, err := verbs.NewEventChannel()
	return manager{events}, err
}}

const resolveTimeout = 10 * time.Second

// manager makes one connection at a time.
type manager struct{ events *verbs.EventChannel }

// expect returns the next event, unless what should cause it has failed.
func (m manager) expect(want verbs.EventType, started error) (verbs.Event, error) {
	if started != nil {
		return verbs.Event{}, started
	}
	e, err := m.events.Next()
	if err == nil && e.Type != want {
		err = fmt.Errorf("rdma_cm reports %q, want %q", e.Type, want)
	}
	return e, err
}

func (m manager) listen(local netip.AddrPort) (netip.AddrPort, func(prepare) ([]byte, error), error) {
	id, err := m.events.NewID()
	if err == nil {
		err = id.Bind(local)
	}
	if err != nil {
		return local, nil, err
	}
	return id.LocalAddr(), m.accept, id.Listen(1)
}

func (m manager) accept(p prepare) ([]byte, error) {
	request, err := m.expect(verbs.EventConnectRequest, nil)
	for request.Type == verbs.EventEstablished { // of an earlier connection
		request, err = m.expect(verbs.EventConnectRequest, nil)
	}
	if err != nil {
		return nil, err
	}
	config, err := m.equip(request.ID, p)
	if err != nil {
		return nil, err
	}
	return request.PrivateData, request.ID.Accept(config)
}

func (m manager) dial(remote netip.AddrPort, p prepare) ([]byte, error) {
	id, err := m.events.NewID()
	if err != nil {
		return nil, err
	}
	if _, err := m.expect(verbs.EventAddrResolved, id.ResolveAddr(remote, resolveTimeout)); err != nil {
		return nil, err
	}
	if _, err := m.expect(verbs.EventRouteResolved, id.ResolveRoute(resolveTimeout)); err != nil {
		return nil, err
	}
	config, err := m.equip(id, p)
	if err != nil {
		return nil, err
	}
	established, err := m.expect(verbs.EventEstablished, id.Connect(config))
	return established.PrivateData, err
}

// equip gives the ID its queues, and returns its part in the handshake.
func (m manager) equip(id *verbs.ID, p prepare) (config verbs.ConnectConfig, err error) {
	device := id.Context()
	domain, err := device.NewProtectionDomain()
	if err != nil {
		return config, err
	}
	q := new(polled)
	if q.completions, err = device.NewCompletionQueue(verbs.CompletionQueueConfig{Entries: capacity.Sends + capacity.Receives}); err != nil {
		return config, err
	}
	q.QueuePair, err = id.NewQueuePair(verbs.QueuePairConfig{
		Domain: domain, SendCompletions: q.completions, ReceiveCompletions: q.completions, Capacity: capacity,
	})
	if err != nil {
		return config, err
	}
	config = verbs.ConnectConfig{Retries: 7, NotReadyRetries: 7, Depth: verbs.ReadDepth{Initiator: 1, Responder: 1}}
	config.PrivateData, err = p(q, device, domain)
	return config, err
}

// polled is a queue pair whose user polls for itself.
type polled struct {
	*verbs.QueuePair
	completions *verbs.CompletionQueue
	batch       [16]verbs.Completion
	ready       []verbs.Completion
}

func (q *polled) next() (verbs.CompletionKind, error) {
	if len(q.ready) == 0 {
		n, err := q.completions.Spin(context.Background(), q.batch[:])
		if err != nil {
			return 0, err
		}
		q.ready = q.batch[:n]
	}
	c := &q.ready[0]
	q.ready = q.ready[1:]
	return c.Kind(), c.Err()
}
