package host

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"golang.org/x/net/netutil"

	"github.com/go-rdma/rdma/bench/internal/suite"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/worker"
)

const (
	// maxSessions bounds the workers at one time. A run needs a server and a hog.
	maxSessions = 4
	// maxInput bounds all that one session may send.
	maxInput = 4 << 10
)

// Serve runs workers for other hosts until ctx ends. It listens at host[:port],
// tells listening where that is, and tells failed of each session that goes wrong.
func Serve(ctx context.Context, address string, listening func(net.Addr), failed func(error)) error {
	l, err := net.Listen("tcp", withPort(address))
	if err != nil {
		return fmt.Errorf("want a host[:port] of this machine: %w", err)
	}
	listening(l.Addr())
	l = netutil.LimitListener(l, maxSessions)

	var sessions sync.WaitGroup
	defer sessions.Wait()
	running, cancel := context.WithCancel(ctx)
	defer cancel()
	context.AfterFunc(running, func() { l.Close() })
	for {
		c, err := l.Accept()
		if ctx.Err() != nil {
			return nil
		}
		if err != nil {
			return err
		}
		sessions.Go(func() {
			defer c.Close()
			defer context.AfterFunc(running, func() { c.Close() })()
			if err := relay(running, c); err != nil && running.Err() == nil {
				failed(fmt.Errorf("%v: %w", c.RemoteAddr(), err))
				_ = json.NewEncoder(c).Encode(worker.Reply{Error: err.Error()})
			}
		})
	}
}

// relay runs one worker for c. Only checked values reach it, never c's bytes.
func relay(ctx context.Context, c net.Conn) error {
	in, out := json.NewDecoder(io.LimitReader(c, maxInput)), json.NewEncoder(c)
	var asked worker.Job
	_ = c.SetReadDeadline(time.Now().Add(patience))
	if err := in.Decode(&asked); err != nil {
		return unlessEOF(err)
	}
	_ = c.SetReadDeadline(time.Time{})
	job, err := admit(asked, c.LocalAddr().(*net.TCPAddr).AddrPort().Addr().Unmap())
	if err != nil {
		return err
	}
	w, reply, err := Run(ctx, Local{}, job)
	if err != nil {
		return err
	}
	defer w.Close()
	for err == nil {
		if err := out.Encode(reply); err != nil {
			return err
		}
		var step worker.Step
		if err := in.Decode(&step); err != nil {
			return unlessEOF(err)
		}
		if step != worker.Begin && step != worker.End {
			return fmt.Errorf("step %q is not %s or %s", step, worker.Begin, worker.End)
		}
		reply, err = w.Do(step)
	}
	return err
}

// admit returns the job to run for a request that arrived at the address local,
// which is where its server will listen.
func admit(asked worker.Job, local netip.Addr) (worker.Job, error) {
	if !slices.Contains(trial.Conditions(), asked.Condition) {
		return worker.Job{}, fmt.Errorf("condition %q is not one of %q", asked.Condition, trial.Conditions())
	}
	if asked.Condition == trial.Quota {
		return worker.Job{}, fmt.Errorf("condition %s does not run between two hosts", trial.Quota)
	}
	job := worker.Job{Role: asked.Role, Condition: asked.Condition}
	if job.Role == worker.Hog || job.Role == worker.Surveyor {
		return job, nil
	}
	if job.Role != worker.Server {
		return worker.Job{}, fmt.Errorf("role %q is not %s, %s or %s", job.Role, worker.Server, worker.Hog, worker.Surveyor)
	}
	job.Workload, job.Contender = asked.Workload, asked.Contender
	job.Setup = trial.Setup{Route: trial.Route{Transport: asked.Setup.Transport, Remote: true}, Host: local, Count: asked.Setup.Count}
	contender, err := suite.Find(job.Workload, job.Contender)
	switch count := job.Setup.Count; {
	case err != nil:
		return worker.Job{}, err
	case !contender.RunsOn(job.Setup.Route):
		return worker.Job{}, fmt.Errorf("%s does not run between two hosts on %v", job.Contender, job.Setup.Transport)
	case count < contender.MinCount || count > trial.MaxCount:
		return worker.Job{}, fmt.Errorf("count %d is not from %d to %d", count, contender.MinCount, trial.MaxCount)
	}
	return job, nil
}

func unlessEOF(err error) error {
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}
