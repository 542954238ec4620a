// Package trial holds the terms that suites, the runner and the reports share.
// A trial is one contender doing one workload once, in a new pair of processes.
package trial

import (
	"fmt"
	"net/netip"
	"time"

	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
)

// WorkloadName names a workload, in all suites.
type WorkloadName string

// ContenderName names a contender within a workload.
type ContenderName string

// Workload is one job, and the contenders that do it.
type Workload struct {
	Name  WorkloadName `json:"name"`
	Title string       `json:"title"`
	// Size is the payload of one message, or zero if there is none.
	Size settings.Size `json:"messageBytes"`
	// Messages is how many messages an operation has, both ways together.
	Messages uint `json:"messagesPerOp"`
	// Callers is set where the workload is a point of a plot over them.
	Callers uint `json:"-"`
	// Mixed says that the library chooses which bytes take a link, so the report tells.
	Mixed bool `json:"-"`
	// Load is set for a paced workload.
	Load Load `json:"-"`
	// Plot is where the workload is a point, if anywhere.
	Plot Plot `json:"-"`

	Contenders []Contender `json:"-"`
	// Subjects are the contenders that the targets are for, and Baseline the one
	// that every rate is divided by.
	Subjects []ContenderName `json:"subjects"`
	Baseline ContenderName   `json:"baseline"`
	// Ceiling is the contender, if any, whose ratio is shown beside the subjects'.
	Ceiling ContenderName `json:"ceiling,omitzero"`
	// Target returns the least that a subject's rate should be as a multiple
	// of a rival's, or zero for no target.
	Target func(subject, rival ContenderName, t rdmanet.Transport, c Condition) float64 `json:"-"`
	// Limits are set where the rate alone does not tell how good a contender is.
	Limits Limits `json:"-"`
}

// NoSlower is the target that the ratio's 95% interval decides: that must exclude a loss of 10%.
// Any other target is for the median.
const NoSlower = 1

// Load is the rate at which a paced workload's operations fall due.
type Load struct {
	// Capacity names the baseline's rate when it is not paced. Workloads that differ only in
	// their Share have the same name here, and a run measures it once for each condition.
	Capacity WorkloadName
	Share    float64
}

// Limits are the most that a subject's figures on shared memory should be, as multiples of
// the baseline's. Zero is no limit.
type Limits struct{ P50, P99, CPU float64 }

// Plot is a chart over message size, or over callers.
type Plot struct {
	File, Title string
	Axis        Axis
}

// Axis is what a plot shows.
type Axis uint8

// The axes.
const (
	TimePerOp Axis = iota + 1
	Bandwidth
	RateOverCallers
)

// Contender is one way to do a workload. Serve and Connect run in processes of
// their own, whose end frees what they hold.
type Contender struct {
	Name ContenderName
	// Suits reports whether the contender can run on a route. Nil means always.
	Suits func(Route) bool
	// Installed says what the host lacks to run the contender. It may be nil.
	Installed func() error
	// MinCount is set for a contender that cannot run for a given time. It does
	// Setup.Count operations, at least this many, and gets no warm-up.
	MinCount uint64

	// OneProcess says that the client's process runs the server too.
	OneProcess bool
	// CopyOf is set for a second entry of a contender, to the name that workers know it by.
	CopyOf ContenderName
	// Program is the worker's executable, if it is not this one.
	Program string
	// Env is set in both processes before they begin.
	Env map[string]string

	// Serve starts the server, which calls fail if it sees something wrong.
	Serve func(s Setup, fail func(error)) (Address, error)
	// Connect makes a client of the server.
	Connect func(s Setup, server Address) (Client, error)
	// Ready says why the client's warm-up must go on. It may be nil.
	Ready func(Setup) error
	// Audit runs in both processes after the measurement. It returns what
	// carried the data, or an error if that is not what was asked for.
	Audit func(Setup) (Label, error)
}

// RunsOn reports whether the contender can run on a route.
func (c Contender) RunsOn(r Route) bool { return c.Suits == nil || c.Suits(r) }

// WarmUntil repeats work, at least once, until ready returns nil.
func WarmUntil(ready, work func() error) error {
	const limit = 30 * time.Second
	for start := time.Now(); ; {
		if err := work(); err != nil {
			return err
		}
		switch err := ready(); {
		case err == nil:
			return nil
		case time.Since(start) > limit:
			return fmt.Errorf("after a warm-up of %v: %w", limit, err)
		}
	}
}

// Address is where a server listens, in the form that its client needs.
type Address string

// Client is the driving side of a trial.
type Client interface {
	// Run works for about d. The first call is the warm-up.
	Run(d time.Duration) (Timing, error)
}

// Route is how the client reaches the server.
type Route struct {
	// Transport is what rdmanet must use.
	Transport rdmanet.Transport `json:"transport"`
	// Remote says that the server is started by "bench serve".
	Remote bool `json:"remote"`
}

// Setup is what both sides know of a trial.
type Setup struct {
	Route
	// Host is the server's address.
	Host netip.Addr
	// Count is the number of operations, for a contender with a MinCount.
	Count uint64
}

// Timing is what a client measured. A latency of zero is unknown.
type Timing struct {
	Ops     uint64        `json:"ops"`
	Elapsed time.Duration `json:"elapsedNs"`
	P50     time.Duration `json:"p50Ns,omitzero"`
	P99     time.Duration `json:"p99Ns,omitzero"`
	// Early and Late are the median latencies of the first and the last tenth of a
	// run of at least DriftOps.
	Early time.Duration `json:"earlyP50Ns,omitzero"`
	Late  time.Duration `json:"lateP50Ns,omitzero"`
	// Bystanders is nil unless the workload measures them.
	Bystanders *Bystanders `json:"bystanders,omitempty"`
	// Pace is nil unless the workload is paced.
	Pace *Pace `json:"pace,omitempty"`
}

// Pace describes a paced load.
type Pace struct {
	Offered float64 `json:"offeredPerSecond"`
	// Lag is how long after its due time an operation was handed to the callers. It is a
	// part of the latency.
	Lag Wait `json:"lag"`
}

// Bystanders is how long other parts of the client's process wait beside the workload.
type Bystanders struct {
	Timer     Wait `json:"timer"`     // past its time
	Socket    Wait `json:"socket"`    // for a round trip on plain TCP
	Goroutine Wait `json:"goroutine"` // from a send on its channel
}

// Wait sums up samples of a time.
type Wait struct {
	P50 time.Duration `json:"p50Ns"`
	P99 time.Duration `json:"p99Ns"`
}

// DriftOps is how many operations make a run long enough to show a drift.
const DriftOps = 10_000_000

// Rate returns operations per second.
func (t Timing) Rate() float64 { return float64(t.Ops) / t.Elapsed.Seconds() }

// Result is the outcome of a trial.
type Result struct {
	Timing
	Label Label `json:"label"`
	// Usage is that of both processes. It is nil for an outside program, whose
	// start-up cannot be told from its work.
	Usage *Usage `json:"usage,omitempty"`
}

// MaxCount bounds Setup.Count.
const MaxCount = 100_000_000
