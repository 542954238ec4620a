// Package report sums a run up, as Markdown, JSON and SVG.
package report

import (
	"encoding/json"
	"io"
	"time"

	"github.com/go-rdma/rdma/bench/internal/runner"
	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// Report is everything about a run.
type Report struct {
	Command string         `json:"command"`
	Started time.Time      `json:"started"`
	Machine trial.Machine  `json:"machine"`
	Peer    *trial.Machine `json:"peer,omitempty"`

	Settings Settings `json:"settings"`
	// Notes say what was left out, and why.
	Notes []string `json:"notes,omitempty"`
	Rows  []Row    `json:"rows"`
}

// Settings are the choices that hold for the whole run.
type Settings struct {
	trial.Route
	Rounds   uint          `json:"rounds"`
	WarmUp   time.Duration `json:"warmUpNs"`
	Duration time.Duration `json:"durationNs"`
	Profiled bool          `json:"profiled"`
}

// Row is one contender's figures for a workload and a condition. Each figure is
// the median of the rounds.
type Row struct {
	Workload  trial.Workload      `json:"workload"`
	Condition trial.Condition     `json:"condition"`
	Contender trial.ContenderName `json:"contender"`
	Label     trial.Label         `json:"label"`

	Rate stats.Spread  `json:"opsPerSecond"`
	P50  time.Duration `json:"p50Ns,omitzero"`
	P99  time.Duration `json:"p99Ns,omitzero"`
	Cost *Cost         `json:"perOp,omitempty"`

	VerbsPerMessage *Verbs `json:"verbsPerMessage,omitempty"`
	VerbsPerMiB     *Verbs `json:"verbsPerMiB,omitempty"`

	// Baseline compares with the workload's baseline, and Rivals with the other
	// contenders that have a target, are from outside or are copies of this one.
	Baseline *Comparison  `json:"baseline,omitempty"`
	Rivals   []Comparison `json:"rivals,omitempty"`
	// Ceiling is the rate of the workload's ceiling as a multiple of the baseline's.
	Ceiling *stats.Ratio `json:"ceiling,omitempty"`
	// Costs compares with the baseline too, in a workload that has limits.
	Costs *Costs `json:"costs,omitempty"`

	Rounds []trial.Result `json:"rounds"`
}

// Cost is what both processes spend on an operation.
type Cost struct {
	CPUNanoseconds float64 `json:"cpuNs"`
	Allocations    float64 `json:"allocations"`
	Dials          float64 `json:"dials,omitzero"`
	LinkBytes      float64 `json:"linkBytes,omitzero"`
}

// Verbs is the work that both processes give their RDMA devices.
type Verbs struct {
	Calls        float64 `json:"calls"`
	WorkRequests float64 `json:"workRequests"`
	Completions  float64 `json:"completions"`
	WakeUps      float64 `json:"wakeUps"`
}

// Add sums up a heat.
func (r *Report) Add(heat runner.Heat) {
	w := heat.Workload
	for _, c := range w.Contenders {
		row := summarize(w, heat.Results[c.Name])
		row.Condition, row.Contender = heat.Condition, c.Name
		row.compare(heat, r.Settings.Transport)
		r.Rows = append(r.Rows, row)
	}
}

func summarize(w trial.Workload, rounds []trial.Result) Row {
	row := Row{
		Workload: w, Label: rounds[0].Label, Rounds: rounds,
		Rate: stats.SpreadOf(rates(rounds)),
		P50:  stats.Median(collect(rounds, func(r trial.Result) time.Duration { return r.P50 })),
		P99:  stats.Median(collect(rounds, func(r trial.Result) time.Duration { return r.P99 })),
	}
	if rounds[0].Usage == nil {
		return row
	}
	perOp := func(amount func(*trial.Usage) uint64) float64 {
		return stats.Median(collect(rounds, func(r trial.Result) float64 { return float64(amount(r.Usage)) / float64(r.Ops) }))
	}
	row.Cost = &Cost{
		CPUNanoseconds: perOp(func(u *trial.Usage) uint64 { return uint64(u.CPU) }),
		Allocations:    perOp(func(u *trial.Usage) uint64 { return u.Allocations }),
		Dials:          perOp(func(u *trial.Usage) uint64 { return u.Dials }),
		LinkBytes:      perOp(func(u *trial.Usage) uint64 { return u.LinkBytes }),
	}
	verbs := Verbs{
		Calls:        perOp(func(u *trial.Usage) uint64 { return u.VerbsCalls }),
		WorkRequests: perOp(func(u *trial.Usage) uint64 { return u.WorkRequests }),
		Completions:  perOp(func(u *trial.Usage) uint64 { return u.Completions }),
		WakeUps:      perOp(func(u *trial.Usage) uint64 { return u.WakeUps }),
	}
	if verbs.WorkRequests > 0 && w.Messages > 0 {
		row.VerbsPerMessage = verbs.over(float64(w.Messages))
		row.VerbsPerMiB = row.VerbsPerMessage.over(float64(w.Size) / float64(settings.MiB))
	}
	return row
}

func (v Verbs) over(n float64) *Verbs {
	return &Verbs{v.Calls / n, v.WorkRequests / n, v.Completions / n, v.WakeUps / n}
}

func rates(rounds []trial.Result) []float64 { return collect(rounds, trial.Result.Rate) }

func collect[T stats.Number](rounds []trial.Result, pick func(trial.Result) T) []T {
	values := make([]T, len(rounds))
	for i, r := range rounds {
		values[i] = pick(r)
	}
	return values
}

// bytesPerSecond returns the payload that travels in one direction.
func (row Row) bytesPerSecond() float64 { return row.Rate.Median * float64(row.Workload.Size) }

// who names the contender, with what carried its data unless the name says so.
func (row Row) who() string {
	if string(row.Label) == string(row.Contender) {
		return string(row.Contender)
	}
	return string(row.Contender) + " (" + string(row.Label) + ")"
}

// WriteJSON writes the whole report, with every round.
func (r *Report) WriteJSON(w io.Writer) error {
	e := json.NewEncoder(w)
	e.SetIndent("", "  ")
	e.SetEscapeHTML(false)
	return e.Encode(r)
}
