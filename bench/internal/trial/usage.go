package trial

import "time"

// Usage is what a process has spent.
type Usage struct {
	CPU         time.Duration `json:"cpuNs"`
	Allocations uint64        `json:"allocations"`

	// Dials are counted by the fan-out's server only.
	Dials uint64 `json:"dials,omitzero"`
	// LinkBytes were written to shared memory or RDMA.
	LinkBytes uint64 `json:"linkBytes,omitzero"`

	VerbsCalls   uint64 `json:"verbsCalls,omitzero"`
	WorkRequests uint64 `json:"workRequests,omitzero"`
	Completions  uint64 `json:"completions,omitzero"`
	WakeUps      uint64 `json:"wakeUps,omitzero"`
}

// Plus returns the sum of u and v.
func (u Usage) Plus(v Usage) Usage {
	return Usage{
		CPU:          u.CPU + v.CPU,
		Allocations:  u.Allocations + v.Allocations,
		Dials:        u.Dials + v.Dials,
		LinkBytes:    u.LinkBytes + v.LinkBytes,
		VerbsCalls:   u.VerbsCalls + v.VerbsCalls,
		WorkRequests: u.WorkRequests + v.WorkRequests,
		Completions:  u.Completions + v.Completions,
		WakeUps:      u.WakeUps + v.WakeUps,
	}
}

// Since returns what was spent between an earlier reading and u.
func (u Usage) Since(earlier Usage) Usage {
	return Usage{
		CPU:          u.CPU - earlier.CPU,
		Allocations:  u.Allocations - earlier.Allocations,
		Dials:        u.Dials - earlier.Dials,
		LinkBytes:    u.LinkBytes - earlier.LinkBytes,
		VerbsCalls:   u.VerbsCalls - earlier.VerbsCalls,
		WorkRequests: u.WorkRequests - earlier.WorkRequests,
		Completions:  u.Completions - earlier.Completions,
		WakeUps:      u.WakeUps - earlier.WakeUps,
	}
}
