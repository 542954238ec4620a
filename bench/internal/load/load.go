// Package load repeats operations for a time, counts them and samples their latency.
package load

import (
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
)

const (
	// minSampleGap keeps reading the clock to a fraction of a percent of the work.
	minSampleGap = 50 * time.Microsecond
	// wantedSamples is how many latencies a run aims for, from all its callers.
	wantedSamples = 10_000
)

// Caller does one operation at a time.
type Caller interface {
	Call() error
}

// Sender is a Caller whose operations get no answer, and so have no latency.
type Sender interface {
	Caller
	// Confirm does one last operation, and returns once the server has said
	// that it received them all.
	Confirm() error
}

// Callers is a trial.Client that runs its callers side by side.
type Callers struct {
	all []Caller
	// perOp is one caller's mean time for an operation in the previous run.
	perOp time.Duration
}

// New returns a client with n callers.
func New(n uint, newCaller func() (Caller, error)) (trial.Client, error) {
	c := &Callers{all: make([]Caller, n)}
	for i := range c.all {
		var err error
		if c.all[i], err = newCaller(); err != nil {
			return nil, err
		}
	}
	return c, nil
}

// Run implements trial.Client.
func (c *Callers) Run(d time.Duration) (trial.Timing, error) {
	n := len(c.all)
	stride, room := uint64(1), 0
	if c.perOp > 0 {
		gap := max(minSampleGap, d*time.Duration(n)/wantedSamples)
		stride = uint64(max(1, gap/c.perOp))
		room = 4 * wantedSamples / n
	}
	tallies := make([]tally, n)
	for i := range tallies {
		tallies[i].latencies = make([]time.Duration, 0, room)
	}
	overhead := clockCost()

	var group errgroup.Group
	start := time.Now()
	for i, caller := range c.all {
		group.Go(func() error { return tallies[i].drive(caller, start, d, stride) })
	}
	if err := group.Wait(); err != nil {
		return trial.Timing{}, err
	}
	timing := trial.Timing{Elapsed: time.Since(start)}

	var latencies []time.Duration
	for _, t := range tallies {
		timing.Ops += t.ops
		latencies = append(latencies, t.latencies...)
	}
	c.perOp = max(1, timing.Elapsed*time.Duration(n)/time.Duration(timing.Ops))
	if first := tallies[0].latencies; timing.Ops >= trial.DriftOps && len(first) >= 10 {
		timing.Early = max(1, stats.Median(first[:len(first)/10])-overhead)
		timing.Late = max(1, stats.Median(first[len(first)-len(first)/10:])-overhead)
	}
	if len(latencies) > 0 {
		slices.Sort(latencies)
		timing.P50 = max(1, stats.Percentile(latencies, 50)-overhead)
		timing.P99 = max(1, stats.Percentile(latencies, 99)-overhead)
	}
	return timing, nil
}

// tally is one caller's share of a run.
type tally struct {
	ops       uint64
	latencies []time.Duration
}

// drive calls until d has passed since start, and times one call in stride on
// average. The gaps are random, so that they cannot keep step with a ring's laps.
// The same readings end the run, which leaves the scheduler free of timers.
func (t *tally) drive(c Caller, start time.Time, d time.Duration, stride uint64) error {
	sender, oneWay := c.(Sender)
	for now := time.Duration(0); now < d; {
		untimed := rand.Uint64N(2*stride - 1)
		for range untimed {
			if err := c.Call(); err != nil {
				return err
			}
		}
		before := time.Since(start)
		if err := c.Call(); err != nil {
			return err
		}
		now = time.Since(start)
		t.ops += untimed + 1
		if !oneWay {
			t.latencies = append(t.latencies, now-before)
		}
	}
	if oneWay {
		t.ops++
		return sender.Confirm()
	}
	return nil
}

// clockCost returns what timing adds to an operation, at the least.
func clockCost() time.Duration {
	start, least := time.Now(), time.Duration(math.MaxInt64)
	for range 100 {
		before := time.Since(start)
		least = min(least, time.Since(start)-before)
	}
	return least
}
