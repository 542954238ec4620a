// Package provider supplies queue pairs on real devices, through package verbs.
//
// A provider runs one goroutine for the connection manager's events, one for
// each completion queue and one for each device. All of them, and their
// descriptors, go with the last queue pair or listener that needs them.
package provider

import (
	"net/netip"
	"sync"
	"sync/atomic"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/pinned"
)

// Provider implements [rc.Provider] on this host's devices.
type Provider struct {
	budget *pinned.Budget
	survey survey
	tally  tally
	// home is the address by which this host last reached itself.
	home atomic.Pointer[netip.Addr]

	mu      sync.Mutex
	manager *manager // nil while nothing is open
}

var _ rc.Provider = (*Provider)(nil)

// New returns a provider whose completion queues draw on budget. It loads and
// opens nothing until it is used.
func New(budget *pinned.Budget) *Provider {
	return &Provider{budget: budget, survey: survey{look: lookAtHost}}
}

// Usable returns a reason if none of the allowed devices can carry a stream.
func (p *Provider) Usable(allowed []string) error { return p.survey.check(allowed) }
