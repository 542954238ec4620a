// Package runner alternates the contenders of each workload over several rounds.
package runner

import (
	"context"
	"fmt"
	"io"
	"net/netip"
	"os"
	"time"

	"github.com/go-rdma/rdma/bench/internal/child"
	"github.com/go-rdma/rdma/bench/internal/host"
	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/worker"
)

// Plan is what to run, and where.
type Plan struct {
	Workloads  []trial.Workload
	Conditions []trial.Condition
	Rounds     uint
	// WarmUp and Duration are the two parts of each trial.
	WarmUp, Duration time.Duration

	Route trial.Route
	// Server runs the servers, which listen on Address.
	Server  host.Host
	Address netip.Addr

	// Cgroup is the folder in which the quota condition makes its control group.
	Cgroup string
	// Profiles is the folder for CPU profiles, if any.
	Profiles string
	Progress io.Writer
}

// Heat is all the trials of one workload under one condition.
type Heat struct {
	Workload  trial.Workload
	Condition trial.Condition
	// Results has each contender's result for each round.
	Results map[trial.ContenderName][]trial.Result
}

// Run carries the plan out. After an error it returns the heats that were complete.
func (p *Plan) Run(ctx context.Context) ([]Heat, error) {
	var heats []Heat
	for _, condition := range p.Conditions {
		capacities := make(map[trial.WorkloadName]float64)
		for _, w := range p.Workloads {
			fmt.Fprintf(p.Progress, "[%d/%d] %s, %s\n", len(heats)+1, len(p.Conditions)*len(p.Workloads), w.Name, condition)
			heat := Heat{w, condition, make(map[trial.ContenderName][]trial.Result)}
			if err := p.runHeat(ctx, heat, capacities); err != nil {
				return heats, fmt.Errorf("%s, %s: %w", w.Name, condition, err)
			}
			heats = append(heats, heat)
		}
	}
	return heats, nil
}

func (p *Plan) runHeat(ctx context.Context, heat Heat, capacities map[trial.WorkloadName]float64) error {
	if heat.Condition == trial.Hog {
		hosts := []host.Host{host.Local{}}
		if p.Route.Remote {
			hosts = append(hosts, p.Server)
		}
		for _, h := range hosts {
			hog, _, err := host.Run(ctx, h, worker.Job{Role: worker.Hog, Condition: trial.Hog})
			if err != nil {
				return err
			}
			defer hog.Close()
		}
	}

	base := entry{plan: p, workload: heat.Workload.Name, condition: heat.Condition}
	if heat.Condition == trial.Quota {
		var err error
		if base.group, err = child.NewQuota(p.Cgroup); err != nil {
			return err
		}
		defer os.Remove(base.group)
	}
	load := heat.Workload.Load
	if load.Share > 0 && capacities[load.Capacity] == 0 {
		capacity, err := p.capacity(ctx, base, heat.Workload.Baseline)
		if err != nil {
			return fmt.Errorf("the capacity of %s: %w", heat.Workload.Baseline, err)
		}
		capacities[load.Capacity] = capacity
	}

	var entries []*entry
	for _, c := range heat.Workload.Contenders {
		e := new(base)
		e.contender, e.rate = c, load.Share*capacities[load.Capacity]
		if err := e.calibrate(ctx); err != nil {
			return fmt.Errorf("%s: %w", c.Name, err)
		}
		entries = append(entries, e)
	}
	for round := range p.Rounds {
		fmt.Fprintf(p.Progress, "  round %d/%d:", round+1, p.Rounds)
		for i := range entries {
			e := entries[(i+int(round))%len(entries)]
			name := e.contender.Name
			result, err := e.run(ctx, round)
			if err != nil {
				fmt.Fprintln(p.Progress)
				return fmt.Errorf("%s: %w", name, err)
			}
			fmt.Fprintf(p.Progress, "  %s %.0f/s", name, result.Rate())
			heat.Results[name] = append(heat.Results[name], result)
		}
		fmt.Fprintln(p.Progress)
	}
	return nil
}

// capacity returns the baseline's median rate when its callers do not pause.
func (p *Plan) capacity(ctx context.Context, e entry, baseline trial.ContenderName) (float64, error) {
	e.contender.Name = baseline
	rates := make([]float64, p.Rounds)
	for round := range p.Rounds {
		result, err := e.run(ctx, round)
		if err != nil {
			return 0, err
		}
		rates[round] = result.Rate()
	}
	fmt.Fprintf(p.Progress, "  capacity of %s: %.0f/s\n", e.contender.Name, stats.Median(rates))
	return stats.Median(rates), nil
}
