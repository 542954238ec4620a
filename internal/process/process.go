// Package process holds what all dials and listeners of a process share: the
// engine, the budget of pinned memory, and what dials have learnt.
package process

import (
	"os"
	"sync"

	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/link/rdma/provider"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/pinned"
	"github.com/go-rdma/rdma/internal/settings"
)

var (
	// Budget is the pinned memory that RDMA may use.
	Budget = pinned.NewBudget(pinned.Allowed())
	// Provider reaches the RDMA devices.
	Provider = provider.New(Budget)
	// Engine has the process's doors and peers, on every transport.
	Engine = &peer.Engine{
		Transports: []link.Transport{shm.Transport{}, shm.Folder{}, &rdma.Transport{Provider: Provider, Budget: Budget}},
		Ledger:     ledger.Process,
		Timing:     peer.DefaultTiming,
	}
	// Dialer dials through it.
	Dialer = &fallback.Dialer{Engine: Engine}
)

// configured is the setting that Budget's limit was last taken from.
var configured struct {
	sync.Mutex
	pinnedMemory settings.Size
}

// Configure applies the settings that hold for the whole process.
func Configure(s *settings.Settings) {
	configureLog(s.Log)
	configureBudget(s.PinnedMemory)
}

func configureBudget(limit settings.Size) {
	configured.Lock()
	defer configured.Unlock()
	if limit == configured.pinnedMemory {
		return
	}
	configured.pinnedMemory = limit
	if limit == 0 {
		limit = pinned.Allowed()
	}
	Budget.SetLimit(limit)
}

// PinnedUsage returns the pinned bytes in use, and the limit that the next dial
// would have.
func PinnedUsage() (used, limit settings.Size) {
	const name = "RDMANET_PINNED_MEMORY"
	alone := map[string]string{name: os.Getenv(name)}
	if s, err := settings.FromEnv(func(name string) string { return alone[name] }); err == nil {
		configureBudget(s.PinnedMemory)
	}
	return Budget.Usage()
}
