// Package process holds what all dials and listeners of a process share: the
// engine, the budgets of memory, and what dials have learnt.
package process

import (
	"os"
	"strings"
	"sync"

	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/link/rdma/provider"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/peer"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/status"
	"github.com/go-rdma/rdma/internal/transport"
)

var (
	// Budget is the pinned memory that RDMA may use.
	Budget = budget.Pinned(budget.DefaultPinned())
	// Rings is the memory that the rings of both transports may take.
	Rings = budget.Rings(0)
	// Provider reaches the RDMA devices.
	Provider = provider.New(Budget)
	// Engine has the process's doors and peers, on every transport.
	Engine = &peer.Engine{
		Transports: []link.Transport{
			shm.Transport{Budget: Rings}, shm.Folder{Budget: Rings}, &rdma.Transport{Provider: Provider, Budget: Budget, Rings: Rings},
		},
		Ledger: ledger.Process,
		Timing: peer.DefaultTiming,
	}
	// Dialer dials through it.
	Dialer = &fallback.Dialer{Engine: Engine}

	// operators answers `rdmanet status`, `drain` and `resume`.
	operators      = &status.Server{Ledger: ledger.Process, Pinned: Budget, Rings: Rings}
	startAnswering = sync.OnceFunc(operators.Start)
)

// limit follows one setting. Its default takes system calls, so that is found only when the
// setting has changed.
type limit struct {
	budget    *budget.Budget
	byDefault func() settings.Size

	mu      sync.Mutex
	known   bool
	setting settings.Size
}

var (
	pinnedLimit = limit{budget: Budget, byDefault: budget.DefaultPinned}
	ringsLimit  = limit{budget: Rings, byDefault: budget.DefaultRings}
)

func (l *limit) set(setting settings.Size) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.known && setting == l.setting {
		return
	}
	if l.known, l.setting = true, setting; setting == 0 {
		setting = l.byDefault()
	}
	l.budget.SetLimit(setting)
}

// Configure applies the settings that hold for the whole process.
func Configure(s *settings.Settings) {
	configureLog(s.Log)
	pinnedLimit.set(s.PinnedMemory)
	ringsLimit.set(s.Memory)
	if s.Unusable != nil {
		operators.Unusable.Store(s.Unusable)
	}
	if sock.Unsupported == nil && s.Transports != transport.SetOf(transport.TCP) {
		startAnswering()
	}
}

// ConfigureBudgets gives them the limits that the next dial would, whatever else is set wrong.
func ConfigureBudgets() {
	only := func(name string) string {
		if strings.HasSuffix(name, "_MEMORY") {
			return os.Getenv(name)
		}
		return ""
	}
	if s, err := settings.FromEnv(only); err == nil {
		pinnedLimit.set(s.PinnedMemory)
		ringsLimit.set(s.Memory)
	}
}
