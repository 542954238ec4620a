package report

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
)

// WriteMarkdown writes the tables of each condition.
func (r *Report) WriteMarkdown(w io.Writer) error {
	var b strings.Builder
	fmt.Fprintf(&b, "- Command: `%s`\n- Machine: %v\n", r.Command, r.Machine)
	if r.Peer != nil {
		fmt.Fprintf(&b, "- Server: %v\n", r.Peer)
	}
	ends := "95% interval of the median"
	if r.Settings.Rounds < stats.MinForInterval {
		ends = fmt.Sprintf("min to max, since a 95%% interval takes %d rounds", stats.MinForInterval)
	}
	fmt.Fprintf(&b, "- Medians of %d × %v. A ratio divides figures of the same round (%s).\n"+
		"- A target of 1 is met if the interval lies above %v. Other targets, and limits, are for the median.\n"+
		"- Latency is the whole round trip, payload is that of one direction, and costs are of both processes.\n",
		r.Settings.Rounds, r.Settings.Duration, ends, tolerated)
	for _, note := range r.Notes {
		fmt.Fprintf(&b, "- %s\n", note)
	}
	for _, condition := range trial.Conditions() {
		rows := slices.DeleteFunc(slices.Clone(r.Rows), func(row Row) bool { return row.Condition != condition })
		if len(rows) > 0 {
			fmt.Fprintf(&b, "\n### Condition: %s\n", condition)
			figures(rows).write(&b)
			rivals(rows).write(&b)
			costs(rows).write(&b)
			paces(rows).write(&b)
			paths(rows).write(&b)
			verbs(rows).write(&b)
			drifts(rows).write(&b)
			bystanders(rows).write(&b)
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}

func figures(rows []Row) table {
	baseline := string(rows[0].Workload.Baseline)
	if slices.ContainsFunc(rows, func(row Row) bool { return string(row.Workload.Baseline) != baseline }) {
		baseline = "baseline"
	}
	t := table{{"Workload", "Contender", "Ops/s", "Payload", "× " + baseline, "Target", "Ceiling", "p50", "p99", "CPU/op", "Allocs/op"}}
	for _, row := range rows {
		var versus, target, ceiling, cpu, allocations string
		if row.Baseline != nil {
			versus, target = row.Baseline.cells()
		}
		if row.Ceiling != nil {
			ceiling = digits(row.Ceiling.Median)
		}
		if row.Cost != nil {
			cpu, allocations = nanoseconds(row.Cost.CPUNanoseconds), fmt.Sprintf("%.2f", row.Cost.Allocations)
		}
		t = append(t, []string{
			string(row.Workload.Name), row.who(), count(row.Rate.Median), bandwidth(row.bytesPerSecond()), versus, target, ceiling,
			nanoseconds(float64(row.P50)), nanoseconds(float64(row.P99)), cpu, allocations,
		})
	}
	return t
}

func rivals(rows []Row) table {
	t := table{{"Workload", "Contender", "Rival", "× rival", "Target"}}
	for _, row := range rows {
		for _, c := range row.Rivals {
			versus, target := c.cells()
			t = append(t, []string{string(row.Workload.Name), row.who(), string(c.Rival), versus, target})
		}
	}
	return t
}

func verbs(rows []Row) table {
	t := table{{"Workload", "Contender", "Both ends, per", "Verbs calls", "Work requests, send and receive", "Completions", "Wake-ups"}}
	for _, row := range rows {
		add := func(per string, v *Verbs) {
			if v != nil {
				t = append(t, []string{
					string(row.Workload.Name), row.who(), per,
					count(v.Calls), count(v.WorkRequests), count(v.Completions), count(v.WakeUps),
				})
			}
		}
		add("message", row.VerbsPerMessage)
		add("MiB", row.VerbsPerMiB)
	}
	return t
}

func drifts(rows []Row) table {
	t := table{{"Workload", "Contender", "Operations", "p50, first tenth", "p50, last tenth"}}
	for _, row := range rows {
		for _, r := range row.Rounds {
			if r.Early > 0 {
				t = append(t, []string{
					string(row.Workload.Name), row.who(), count(float64(r.Ops)), nanoseconds(float64(r.Early)), nanoseconds(float64(r.Late)),
				})
			}
		}
	}
	return t
}

func bystanders(rows []Row) table {
	t := table{{"Workload", "Contender", "Timer late: p50, p99", "Plain socket: p50, p99", "Goroutine woken: p50, p99"}}
	for _, row := range rows {
		if row.Rounds[0].Bystanders != nil {
			t = append(t, []string{
				string(row.Workload.Name), row.who(),
				row.wait(func(r trial.Result) trial.Wait { return r.Bystanders.Timer }),
				row.wait(func(r trial.Result) trial.Wait { return r.Bystanders.Socket }),
				row.wait(func(r trial.Result) trial.Wait { return r.Bystanders.Goroutine }),
			})
		}
	}
	return t
}

func costs(rows []Row) table {
	t := table{{"Workload", "Contender", "p50 × baseline", "Limit", "p99 × baseline", "Limit", "CPU × baseline", "Limit"}}
	for _, row := range rows {
		if row.Costs != nil {
			line := []string{string(row.Workload.Name), row.who()}
			for _, c := range []Comparison{row.Costs.P50, row.Costs.P99, row.Costs.CPU} {
				versus, limit := c.cells()
				line = append(line, versus, limit)
			}
			t = append(t, line)
		}
	}
	return t
}

func paces(rows []Row) table {
	t := table{{"Workload", "Contender", "Offered/s", "Done/s", "Pacer late: p50, p99"}}
	for _, row := range rows {
		if pace := row.Rounds[0].Pace; pace != nil {
			t = append(t, []string{
				string(row.Workload.Name), row.who(), count(pace.Offered), count(row.Rate.Median),
				row.wait(func(r trial.Result) trial.Wait { return r.Pace.Lag }),
			})
		}
	}
	return t
}

func paths(rows []Row) table {
	t := table{{"Workload", "Contender", "Dials per request", "Bytes on links per request, with headers"}}
	for _, row := range rows {
		if row.Workload.Mixed {
			requests := float64(max(1, row.Workload.Messages/2))
			t = append(t, []string{string(row.Workload.Name), row.who(), count(row.Cost.Dials / requests), count(row.Cost.LinkBytes / requests)})
		}
	}
	return t
}

// wait gives the medians over the rounds of a wait's p50 and p99.
func (row Row) wait(pick func(trial.Result) trial.Wait) string {
	p50 := stats.Median(collect(row.Rounds, func(r trial.Result) time.Duration { return pick(r).P50 }))
	p99 := stats.Median(collect(row.Rounds, func(r trial.Result) time.Duration { return pick(r).P99 }))
	return nanoseconds(float64(p50)) + ", " + nanoseconds(float64(p99))
}

func (c Comparison) cells() (ratio, target string) {
	ends := cmp.Or(c.Ratio.Interval, &stats.Interval{Low: c.Ratio.Min, High: c.Ratio.Max})
	if c.Target != nil {
		target = fmt.Sprintf("%.3g %s", c.Target.Ratio, c.Target.Verdict)
	}
	return fmt.Sprintf("%s (%s to %s)", digits(c.Ratio.Median), digits(ends.Low), digits(ends.High)), target
}

// table is a line of headings and then lines of cells.
type table [][]string

// write pads the cells, so that the table also reads well in a terminal. It
// leaves out a table that has headings only.
func (t table) write(b *strings.Builder) {
	if len(t) == 1 {
		return
	}
	widths, rule := make([]int, len(t[0])), make([]string, len(t[0]))
	for i := range widths {
		for _, line := range t {
			widths[i] = max(widths[i], utf8.RuneCountInString(line[i]))
		}
		rule[i] = strings.Repeat("-", widths[i])
	}
	b.WriteString("\n")
	for _, line := range slices.Insert(t, 1, rule) {
		for i, cell := range line {
			fmt.Fprintf(b, "| %-*s ", widths[i], cell)
		}
		b.WriteString("|\n")
	}
}
