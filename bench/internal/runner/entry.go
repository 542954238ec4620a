package runner

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/go-rdma/rdma/bench/internal/host"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/worker"
)

// grace is how much longer than planned a trial may take. It allows for
// emulated machines.
const grace = 2 * time.Minute

// maxGrowth bounds the step from one count to the next, since a very short run
// says little about the rate.
const maxGrowth = 100

// entry is one contender in one heat.
type entry struct {
	plan      *Plan
	workload  trial.WorkloadName
	contender trial.Contender
	condition trial.Condition
	group     string // the control group of its workers, if any
	count     uint64
	rate      float64 // that a paced workload offers
}

// calibrate finds how many operations fill a trial, for a contender that has to
// be told.
func (e *entry) calibrate(ctx context.Context) error {
	for e.count = e.contender.MinCount; e.count > 0; {
		result, err := e.run(ctx, 0)
		if err != nil {
			return err
		}
		if result.Elapsed >= e.plan.Duration/10 || e.count == trial.MaxCount {
			break
		}
	}
	return nil
}

// run does one trial.
func (e *entry) run(ctx context.Context, round uint) (trial.Result, error) {
	limit := e.plan.WarmUp + e.plan.Duration + grace
	ctx, cancel := context.WithTimeoutCause(ctx, limit, fmt.Errorf("the trial is stuck: no result after %v", limit))
	defer cancel()
	result, err := e.play(ctx, round)
	if err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if err == nil && e.count > 0 {
		// The count only grows, so that one slow trial cannot make the next too
		// short to show what the contender can do.
		fill := uint64(result.Rate() * e.plan.Duration.Seconds())
		e.count = max(e.count, min(fill, maxGrowth*e.count, trial.MaxCount))
	}
	return result, err
}

func (e *entry) play(ctx context.Context, round uint) (trial.Result, error) {
	local, serverHost := host.Local{Program: e.contender.Program, Group: e.group}, e.plan.Server
	if !e.plan.Route.Remote {
		serverHost = local
	}
	server, listening, err := host.Run(ctx, serverHost, e.job(worker.Server, round))
	if err != nil {
		return trial.Result{}, err
	}
	defer server.Close()

	job := e.job(worker.Client, round)
	job.Server, job.WarmUp, job.Duration = listening.Address, e.plan.WarmUp, e.plan.Duration
	job.Rate, job.Seed = e.rate, uint64(round)
	client, _, err := host.Run(ctx, local, job)
	if err != nil {
		return trial.Result{}, errors.Join(err, complaint(server))
	}
	defer client.Close()

	for _, h := range []*worker.Handle{server, client} {
		if _, err := h.Do(worker.Begin); err != nil {
			return trial.Result{}, err
		}
	}
	ran, err := client.Do(worker.Run)
	if err != nil {
		return trial.Result{}, errors.Join(err, complaint(server))
	}
	result := trial.Result{Timing: ran.Timing}
	var usage trial.Usage
	for _, h := range []*worker.Handle{client, server} {
		ended, err := h.Do(worker.End)
		if err != nil {
			return trial.Result{}, err
		}
		usage = usage.Plus(ended.Usage)
		// An emulated device at either end makes the figure an emulated one.
		if result.Label == "" || ended.Label == trial.SoftRoCE {
			result.Label = ended.Label
		}
	}
	if e.contender.MinCount == 0 {
		result.Usage = &usage
	}
	return result, nil
}

func (e *entry) job(role worker.Role, round uint) worker.Job {
	job := worker.Job{
		Role: role, Workload: e.workload, Contender: cmp.Or(e.contender.CopyOf, e.contender.Name), Condition: e.condition,
		Setup: trial.Setup{Route: e.plan.Route, Host: e.plan.Address, Count: e.count},
	}
	local := role == worker.Client || !e.plan.Route.Remote
	if e.plan.Profiles != "" && local && e.contender.MinCount == 0 {
		name := fmt.Sprintf("%s.%s.%s.%s.%d.prof", e.workload, e.condition, e.contender.Name, role, round+1)
		job.Profile = filepath.Join(e.plan.Profiles, name)
	}
	return job
}

// complaint returns what a server has to say after its client has failed.
func complaint(server *worker.Handle) error {
	_, err := server.Do(worker.End)
	return err
}
