package verbsload

import (
	"context"
	"net/netip"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/verbs"
)

// The ways that use endpoints. A process has one completion queue for them all.
var (
	BlockingGroup = groupWay("group-blocking", false)
	PollingGroup  = groupWay("group-polling", true)
)

func groupWay(name trial.ContenderName, polling bool) Way {
	return Way{name: name, open: func() (connector, error) {
		g, err := verbs.NewGroup(verbs.GroupConfig{Capacity: capacity, Polling: polling, Placement: verbs.SharedQueues(1)})
		return group{g}, err
	}}
}

type group struct{ *verbs.Group }

func (g group) listen(local netip.AddrPort) (netip.AddrPort, func(prepare) ([]byte, error), error) {
	l, err := g.Listen(local)
	if err != nil {
		return local, nil, err
	}
	return l.Addr(), func(p prepare) ([]byte, error) { return peerData(l.Accept(context.Background(), p.config())) }, nil
}

func (g group) dial(remote netip.AddrPort, p prepare) ([]byte, error) {
	return peerData(g.Dial(context.Background(), remote, p.config()))
}

func (p prepare) config() verbs.EndpointConfig {
	return verbs.EndpointConfig{Prepare: func(e *verbs.Endpoint) ([]byte, error) { return p(endpoint{e}, e.Context(), e.Domain()) }}
}

func peerData(e *verbs.Endpoint, err error) ([]byte, error) {
	if err != nil {
		return nil, err
	}
	return e.PeerData(), nil
}

type endpoint struct{ *verbs.Endpoint }

func (e endpoint) next() (verbs.CompletionKind, error) {
	c, err := e.Next(context.Background())
	return c.Kind(), err
}
