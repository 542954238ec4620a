// Package suite lists the workloads with their contenders and targets. Each
// suite is a file with a function that All calls.
package suite

import (
	"fmt"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/bench/internal/trial"
)

// All returns the workloads of every suite.
func All() []trial.Workload {
	return slices.Concat(connections(), services(), oneSided(), typedVerbs(), objects(), globalMemory())
}

// Find returns one contender of one workload.
func Find(workload trial.WorkloadName, contender trial.ContenderName) (trial.Contender, error) {
	all := All()
	if _, suffix, ok := strings.Cut(string(workload), callersMark); ok {
		if n, err := ParseCallers(suffix); err == nil {
			all = append(all, WithCallers(n)...)
		}
	}
	for _, w := range all {
		for _, c := range w.Contenders {
			if w.Name == workload && c.Name == contender {
				return c, nil
			}
		}
	}
	return trial.Contender{}, fmt.Errorf("no workload %q with a contender %q: run the same version of bench on both hosts", workload, contender)
}
