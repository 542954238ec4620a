package report

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/bench/internal/runner"
	"github.com/go-rdma/rdma/bench/internal/stats"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestRatiosTargetsAndCounts(t *testing.T) {
	result := func(label trial.Label, ops uint64, usage *trial.Usage) []trial.Result {
		return []trial.Result{{Timing: trial.Timing{Ops: ops, Elapsed: time.Second}, Label: label, Usage: usage}}
	}
	var r Report
	r.Add(runner.Heat{
		Condition: trial.Default,
		Workload: trial.Workload{
			Name: "echo", Size: 1024, Messages: 2, Subjects: []trial.ContenderName{"new"}, Baseline: "tcp", Ceiling: "pipe",
			Contenders: []trial.Contender{{Name: "new"}, {Name: "tcp"}, {Name: "outside", MinCount: 1}, {Name: "pipe"}},
			Target:     func(_, _ trial.ContenderName, _ rdmanet.Transport, _ trial.Condition) float64 { return 2 },
		},
		Results: map[trial.ContenderName][]trial.Result{
			"new":     result(trial.SoftRoCE, 3000, &trial.Usage{CPU: 6 * time.Millisecond, Allocations: 1500, WorkRequests: 6000}),
			"tcp":     result(trial.TCP, 1000, &trial.Usage{}),
			"pipe":    result(trial.OneProcess, 7000, nil),
			"outside": result(trial.SoftRoCE, 2000, nil),
		},
	})
	var b strings.Builder
	require.NoError(t, r.WriteMarkdown(&b))
	text := strings.Join(strings.Fields(b.String()), " ")
	for _, line := range []string{
		"| echo | new (emulated Soft-RoCE) | 3.00 k | 3.07 MB/s | 3.00 (3.00 to 3.00) | 2 met | 7.00 | | | 2.00 µs | 0.50 |",
		"| echo | outside (emulated Soft-RoCE) | 2.00 k | 2.05 MB/s | 2.00 (2.00 to 2.00) | | | | | | |",
		"| outside | 1.50 (1.50 to 1.50) | 2 MISSED |",
		"| message | 0 | 1.00 | 0 | 0 |",
		"| MiB | 0 | 1.02 k | 0 | 0 |",
	} {
		assert.Contains(t, text, line)
	}
}

func TestThreeDigits(t *testing.T) {
	for v, want := range map[float64]string{0.01234: "0.0123", 9.996: "10.0", 999.4: "999", 999.6: "1.00 k", 12.34e6: "12.3 M"} {
		assert.Equal(t, want, count(v))
	}
}

func TestNoSlowerIsDecidedByTheInterval(t *testing.T) {
	for _, c := range []struct {
		least  float64
		ratios []float64
		want   Verdict
	}{
		{trial.NoSlower, []float64{0.91, 0.95, 0.95, 0.95, 0.97, 0.99}, Met},
		{trial.NoSlower, []float64{0.89, 2, 2, 2, 2, 2}, Unsure},
		{trial.NoSlower, []float64{0.5, 2, 2, 2, 2, 2, 2, 2, 2}, Met},
		{trial.NoSlower, []float64{2, 2, 2, 2, 2}, Unsure},
		{trial.NoSlower, []float64{0.8, 0.8, 0.8, 0.8, 1, 1}, Missed},
		{2, []float64{0.5, 2, 2}, Met},
		{2, []float64{1.99, 1.99, 1.99, 1.99, 1.99, 1.99}, Missed},
	} {
		ratio := stats.Ratios(c.ratios, slices.Repeat([]float64{1}, len(c.ratios)))
		assert.Equal(t, c.want, reaches(ratio, c.least), c)
	}
}

func TestLimitsDialsAndPace(t *testing.T) {
	result := func(label trial.Label, p50, p99, cpu time.Duration) []trial.Result {
		pace := &trial.Pace{Offered: 1500, Lag: trial.Wait{P50: 7, P99: 9}}
		timing := trial.Timing{Ops: 1000, Elapsed: time.Second, P50: p50, P99: p99, Pace: pace}
		return []trial.Result{{Timing: timing, Label: label, Usage: &trial.Usage{CPU: cpu, Dials: 2000, LinkBytes: 800_000}}}
	}
	r := Report{Settings: Settings{Route: trial.Route{Transport: rdmanet.SharedMemory}}}
	r.Add(runner.Heat{
		Condition: trial.Default,
		Workload: trial.Workload{
			Name: "burst", Messages: 8, Mixed: true, Subjects: []trial.ContenderName{"new"}, Baseline: "tcp",
			Contenders: []trial.Contender{{Name: "new"}, {Name: "tcp"}}, Limits: trial.Limits{P50: 1, CPU: 1.2},
			Target: func(_, _ trial.ContenderName, _ rdmanet.Transport, _ trial.Condition) float64 { return 0 },
		},
		Results: map[trial.ContenderName][]trial.Result{"new": result(trial.SharedMemory, 10, 90, 130), "tcp": result(trial.TCP, 20, 30, 100)},
	})
	var b strings.Builder
	require.NoError(t, r.WriteMarkdown(&b))
	text := strings.Join(strings.Fields(b.String()), " ")
	assert.Contains(t, text, "| new (shm) | 0.500 (0.500 to 0.500) | 1 met | 3.00 (3.00 to 3.00) | | 1.30 (1.30 to 1.30) | 1.2 MISSED |")
	assert.Contains(t, text, "| new (shm) | 1.50 k | 1.00 k | 7.00 ns, 9.00 ns |")
	assert.Contains(t, text, "| new (shm) | 0.500 | 200 |")
}
