// Package suite lists the workloads with their contenders and targets. Each
// suite is a file with a function that All calls.
package suite

import (
	"fmt"
	"slices"

	"github.com/go-rdma/rdma/bench/internal/trial"
)

// All returns the workloads of every suite.
func All() []trial.Workload {
	return slices.Concat(connections(), oneSided(), typedVerbs(), objects(), globalMemory())
}

// Find returns one contender of one workload.
func Find(workload trial.WorkloadName, contender trial.ContenderName) (trial.Contender, error) {
	for _, w := range All() {
		for _, c := range w.Contenders {
			if w.Name == workload && c.Name == contender {
				return c, nil
			}
		}
	}
	return trial.Contender{}, fmt.Errorf("no workload %q with a contender %q: run the same version of bench on both hosts", workload, contender)
}
