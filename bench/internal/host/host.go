// Package host starts workers, on this machine or through "bench serve" on another.
package host

import (
	"context"
	"io"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/worker"
)

// Host is a machine that runs workers.
type Host interface {
	// Start returns the link to a new worker, which ends with the link or with ctx.
	Start(ctx context.Context, c trial.Condition) (io.ReadWriteCloser, error)
}

// Run starts a worker on h, gives it a job and returns its reply.
func Run(ctx context.Context, h Host, job worker.Job) (*worker.Handle, worker.Reply, error) {
	link, err := h.Start(ctx, job.Condition)
	if err != nil {
		return nil, worker.Reply{}, err
	}
	return worker.Assign(link, job)
}

// Survey asks h what it is and what it lacks.
func Survey(ctx context.Context, h Host) (worker.Survey, error) {
	ctx, cancel := context.WithTimeout(ctx, 3*patience)
	defer cancel()
	w, reply, err := Run(ctx, h, worker.Job{Role: worker.Surveyor, Condition: trial.Default})
	if err != nil {
		return worker.Survey{}, err
	}
	return reply.Survey, w.Close()
}
