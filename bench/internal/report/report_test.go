package report

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/bench/internal/runner"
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
			Name: "echo", Size: 1024, Messages: 2, Subject: "new", Baseline: "tcp",
			Contenders: []trial.Contender{{Name: "new"}, {Name: "tcp"}, {Name: "outside", MinCount: 1}},
			Target:     func(trial.ContenderName, rdmanet.Transport, trial.Condition) float64 { return 2 },
		},
		Results: map[trial.ContenderName][]trial.Result{
			"new":     result(trial.SoftRoCE, 3000, &trial.Usage{CPU: 6 * time.Millisecond, Allocations: 1500, WorkRequests: 6000}),
			"tcp":     result(trial.TCP, 1000, &trial.Usage{}),
			"outside": result(trial.SoftRoCE, 2000, nil),
		},
	})
	var b strings.Builder
	require.NoError(t, r.WriteMarkdown(&b))
	text := strings.Join(strings.Fields(b.String()), " ")
	for _, line := range []string{
		"| echo | new (emulated Soft-RoCE) | 3.00 k | 3.07 MB/s | 3.00 (3.00 to 3.00) | 2 met | | | 2.00 µs | 0.50 |",
		"| echo | outside (emulated Soft-RoCE) | 2.00 k | 2.05 MB/s | 2.00 (2.00 to 2.00) | | | | | |",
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
