package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/testkit/lab"
)

func TestRDMAEveryVerbsShapeRuns(t *testing.T) {
	lab.RequireRDMA(t)
	for contenders, c := range map[string]struct {
		workloads string
		rows      int
	}{
		"verbs":                        {"^verbs-((write|write-echo|writes|read)-4KiB|send-64B-x8|fetch-add|compare-swap)$", 7},
		"group-blocking,group-polling": {"^verbs-send-64B$", 2},
	} {
		r, _ := smoke(t, "-transport", "rdma", "-workloads", c.workloads, "-contenders", contenders)
		require.Len(t, r.Rows, c.rows)
		for _, row := range r.Rows {
			assert.Contains(t, []trial.Label{trial.RDMA, trial.SoftRoCE}, row.Label, row.Workload.Name)
			assert.Positive(t, row.Rounds[0].Ops, row.Workload.Name)
		}
	}
}
