package report

import (
	"slices"

	"github.com/go-rdma/rdma/bench/internal/runner"
	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/rdmanet"
)

// Comparison is a figure as a multiple of a rival's in the same round.
type Comparison struct {
	Rival  trial.ContenderName `json:"rival"`
	Ratio  stats.Ratio         `json:"ratio"`
	Target *Target             `json:"target,omitempty"`
}

// Costs are the figures of which less is better.
type Costs struct {
	P50 Comparison `json:"p50"`
	P99 Comparison `json:"p99"`
	CPU Comparison `json:"cpu"`
}

// Target is the least that a ratio of rates should be, or the most for one of costs.
type Target struct {
	Ratio   float64 `json:"ratio"`
	Verdict Verdict `json:"verdict"`
}

// Verdict is what a run says of a target.
type Verdict string

// The verdicts.
const (
	Met    Verdict = "met"
	Missed Verdict = "MISSED"
	Unsure Verdict = "UNSURE" // the median is no slower, but the rounds are too few or too varied to show it
)

// tolerated is the ratio that the interval of a contender that is no slower lies above.
const tolerated = 0.9

func reaches(ratio stats.Ratio, least float64) Verdict {
	switch {
	case least != trial.NoSlower:
		return metIf(ratio.Median >= least)
	case ratio.Median <= tolerated:
		return Missed
	case ratio.Interval == nil || ratio.Interval.Low <= tolerated:
		return Unsure
	}
	return Met
}

func metIf(met bool) Verdict {
	if met {
		return Met
	}
	return Missed
}

// compare sets the row against the other contenders of its heat.
func (row *Row) compare(heat runner.Heat, t rdmanet.Transport) {
	w := heat.Workload
	subject := slices.Contains(w.Subjects, row.Contender)
	for _, rival := range w.Contenders {
		if rival.Name == row.Contender {
			continue
		}
		by := func(figure func(trial.Result) float64) Comparison {
			return Comparison{Rival: rival.Name, Ratio: stats.Ratios(collect(row.Rounds, figure), collect(heat.Results[rival.Name], figure))}
		}
		cost := func(most float64, figure func(trial.Result) float64) Comparison {
			c := by(figure)
			if subject && most > 0 && t == rdmanet.SharedMemory {
				c.Target = &Target{most, metIf(c.Ratio.Median <= most)}
			}
			return c
		}
		versus := by(trial.Result.Rate)
		if least := w.Target(row.Contender, rival.Name, t, heat.Condition); subject && least > 0 {
			versus.Target = &Target{least, reaches(versus.Ratio, least)}
		}
		outside := rival.MinCount > 0 || rival.Installed != nil
		switch {
		case rival.Name == w.Baseline:
			row.Baseline = &versus
		case versus.Target != nil || subject && outside || rival.CopyOf == row.Contender:
			row.Rivals = append(row.Rivals, versus)
		}
		if onBaseline := heat.Results[w.Baseline]; subject && rival.Name == w.Ceiling && onBaseline != nil {
			row.Ceiling = new(stats.Ratios(rates(heat.Results[rival.Name]), rates(onBaseline)))
		}
		if rival.Name == w.Baseline && w.Limits != (trial.Limits{}) {
			row.Costs = &Costs{
				P50: cost(w.Limits.P50, func(r trial.Result) float64 { return float64(r.P50) }),
				P99: cost(w.Limits.P99, func(r trial.Result) float64 { return float64(r.P99) }),
				CPU: cost(w.Limits.CPU, func(r trial.Result) float64 { return float64(r.Usage.CPU) / float64(r.Ops) }),
			}
		}
	}
}
