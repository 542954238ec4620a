package load

import (
	"slices"
	"time"

	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
)

// Stopwatch is a trial.Client for a slow operation of which only a part counts.
// It does the operation once and returns the time of that part.
type Stopwatch func() (time.Duration, error)

// Run implements trial.Client.
func (op Stopwatch) Run(d time.Duration) (trial.Timing, error) {
	var timing trial.Timing
	latencies := make([]time.Duration, 0, wantedSamples)
	for start := time.Now(); timing.Ops == 0 || time.Since(start) < d; timing.Ops++ {
		took, err := op()
		if err != nil {
			return trial.Timing{}, err
		}
		timing.Elapsed += took
		latencies = append(latencies, took)
	}
	slices.Sort(latencies)
	timing.P50, timing.P99 = stats.Percentile(latencies, 50), stats.Percentile(latencies, 99)
	return timing, nil
}
