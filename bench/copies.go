package main

import (
	"context"
	"fmt"
	"os"
	"slices"

	"github.com/go-rdma/rdma/bench/internal/network"
	"github.com/go-rdma/rdma/bench/internal/release"
	"github.com/go-rdma/rdma/bench/internal/runner"
	"github.com/go-rdma/rdma/bench/internal/trial"
)

// addRelease enters rdmanet once more, with the library of a revision. The returned function
// removes what was built for that.
func addRelease(ctx context.Context, plan *runner.Plan, revision string) (remove func(), err error) {
	folder, err := os.MkdirTemp("", "rdmanet-bench")
	if err != nil {
		return nil, err
	}
	remove = func() { os.RemoveAll(folder) }
	fmt.Fprintln(plan.Progress, "Building the workloads against", revision)
	program, err := release.Build(ctx, ".", revision, folder)
	if err == nil {
		err = addCopy(plan, network.RDMANet.Name, "release", program)
	} else {
		err = fmt.Errorf("want a revision of the Git checkout in whose bench folder this runs: %w", err)
	}
	if err != nil {
		remove()
		return nil, fmt.Errorf("-release %s: %w", revision, err)
	}
	return remove, nil
}

// addCopy enters a contender under a second name, in every workload that has it. program is
// the copy's worker, if that is not this program.
func addCopy(plan *runner.Plan, original, name trial.ContenderName, program string) error {
	err := fmt.Errorf("it needs %s among the contenders, which are %s", original, join(contenderNames(plan.Workloads)))
	for i, w := range plan.Workloads {
		if at := slices.IndexFunc(w.Contenders, func(c trial.Contender) bool { return c.Name == original }); at >= 0 {
			c := w.Contenders[at]
			c.Name, c.CopyOf, c.Program = name, original, program
			w.Contenders = append(w.Contenders, c)
			plan.Workloads[i], err = w, nil
		}
	}
	return err
}
