package load

import (
	"math/rand/v2"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
)

// Paced is a trial.Client whose operations fall due on a Poisson schedule, however long
// earlier ones take. Latency counts from the due time, and so includes any wait for a caller.
type Paced struct {
	callers []Caller
	rate    float64
	random  *rand.Rand
	// sleepUntil returns as soon after a time as it can, without spinning.
	sleepUntil func(time.Time) error
}

// Paced returns a client that gives the same callers rate operations a second.
func (c *Callers) Paced(rate float64, seed uint64) (*Paced, error) {
	sleepUntil, err := newAlarm()
	return &Paced{c.all, rate, rand.New(rand.NewPCG(seed, 0)), sleepUntil}, err
}

// schedule returns the times before d at which operations are due. The first is zero.
func (p *Paced) schedule(d time.Duration) (due []time.Duration) {
	for at := 0.0; at < d.Seconds(); at += p.random.ExpFloat64() / p.rate {
		due = append(due, time.Duration(at*float64(time.Second)))
	}
	return due
}

// Run implements trial.Client. It returns when every operation that fell due is done.
func (p *Paced) Run(d time.Duration) (trial.Timing, error) {
	due := p.schedule(d)
	latencies, lags := make([]time.Duration, len(due)), make([]time.Duration, len(due))
	// The queue has room for all, so that slow callers never hold the schedule up.
	queue := make(chan int, len(due))
	var group errgroup.Group
	start := time.Now()
	for _, caller := range p.callers {
		group.Go(func() error {
			for i := range queue {
				if err := caller.Call(); err != nil {
					return err
				}
				latencies[i] = time.Since(start) - due[i]
			}
			return nil
		})
	}
	group.Go(func() error {
		defer close(queue)
		for i, at := range due {
			if err := p.sleepUntil(start.Add(at)); err != nil {
				return err
			}
			lags[i] = time.Since(start) - at
			queue <- i
		}
		return p.sleepUntil(start.Add(d))
	})
	if err := group.Wait(); err != nil {
		return trial.Timing{}, err
	}
	elapsed, latency := time.Since(start), WaitOf(latencies)
	return trial.Timing{
		Ops: uint64(len(due)), Elapsed: elapsed, P50: latency.P50, P99: latency.P99,
		Pace: &trial.Pace{Offered: p.rate, Lag: WaitOf(lags)},
	}, nil
}

// WaitOf sorts samples of a time, and sums them up.
func WaitOf(samples []time.Duration) trial.Wait {
	slices.Sort(samples)
	return trial.Wait{P50: stats.Percentile(samples, 50), P99: stats.Percentile(samples, 99)}
}
