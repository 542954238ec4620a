// Package process holds what all dials and listeners of a process share: the
// fabrics, the budget of pinned memory, and what dials have learnt.
package process

import (
	"sync/atomic"

	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/fabric/rc"
	"github.com/go-rdma/rdma/internal/fabric/rdma"
	"github.com/go-rdma/rdma/internal/fabric/shm"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/pinned"
	"github.com/go-rdma/rdma/internal/settings"
)

var (
	// Budget is the pinned memory that RDMA may use.
	Budget = pinned.NewBudget(pinned.Allowed())
	// Provider reaches the RDMA devices.
	Provider = rdma.New(Budget)
	// Dialer dials on every fabric. Listeners use its fabrics too.
	Dialer = &fallback.Dialer{
		Fabrics: []fabric.Fabric{shm.Fabric{}, &rc.Fabric{Provider: Provider, Budget: Budget}},
		Ledger:  ledger.Process,
	}
)

var configuredBudget atomic.Int64

// Configure applies the settings that hold for the whole process.
func Configure(s *settings.Settings) {
	configureLog(s.Log)
	if settings.Size(configuredBudget.Swap(int64(s.PinnedMemory))) == s.PinnedMemory {
		return
	}
	if s.PinnedMemory == 0 {
		Budget.SetLimit(pinned.Allowed())
	} else {
		Budget.SetLimit(s.PinnedMemory)
	}
}
