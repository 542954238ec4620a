// Package worker is the process that plays one side of a trial, and the way to
// talk to it.
//
// A worker reads a Job from standard input, then Steps, and writes a Reply to
// each. All are JSON. It exits when its input ends.
package worker

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/go-rdma/rdma/bench/internal/trial"
)

// Role is what a worker does.
type Role string

// The roles.
const (
	Server   Role = "server"
	Client   Role = "client"
	Hog      Role = "hog"
	Surveyor Role = "surveyor"
)

// Job tells a worker what to be. The reply comes once a server listens, or a
// client has warmed up.
type Job struct {
	Role      Role
	Workload  trial.WorkloadName
	Contender trial.ContenderName
	Condition trial.Condition
	Setup     trial.Setup

	// Server, WarmUp and Duration are for a client.
	Server           trial.Address
	WarmUp, Duration time.Duration
	// Rate paces a client to so many operations a second, on the schedule that Seed picks.
	Rate float64
	Seed uint64
	// Profile is the file for a CPU profile of the measurement, if any.
	Profile string
}

// Step is a stage of the measurement.
type Step string

// The steps, in their order. Run is for a client only.
const (
	Begin Step = "begin"
	Run   Step = "run"
	End   Step = "end"
)

// Reply answers a Job or a Step.
type Reply struct {
	Error   string        `json:",omitzero"`
	Address trial.Address `json:",omitzero"` // from a server, to its Job
	Survey  Survey        `json:",omitzero"` // from a surveyor, to its Job
	Timing  trial.Timing  `json:",omitzero"` // to Run
	Usage   trial.Usage   `json:",omitzero"` // to End
	Label   trial.Label   `json:",omitzero"` // to End
}

// Survey describes a host.
type Survey struct {
	Machine trial.Machine
	// Lacks says why a contender cannot run there.
	Lacks map[trial.ContenderName]string
}

// Handle controls a worker, on this host or another. Close ends the worker.
type Handle struct {
	io.Closer
	role Role
	out  *json.Encoder
	in   *json.Decoder
}

// Assign gives its job to the worker at the other end of link, and returns its
// reply. It closes the link if that fails.
func Assign(link io.ReadWriteCloser, job Job) (*Handle, Reply, error) {
	h := &Handle{link, job.Role, json.NewEncoder(link), json.NewDecoder(link)}
	reply, err := h.await(h.out.Encode(job))
	if err != nil {
		link.Close()
		return nil, reply, err
	}
	return h, reply, nil
}

// Do has the worker take a step.
func (h *Handle) Do(step Step) (Reply, error) { return h.await(h.out.Encode(step)) }

// await reads a reply even if the request could not be sent, since a worker
// that has failed says why before it exits.
func (h *Handle) await(sendErr error) (Reply, error) {
	var reply Reply
	if err := h.in.Decode(&reply); err != nil {
		return reply, fmt.Errorf("no reply from the %s: %w", h.role, cmp.Or(sendErr, err))
	}
	if reply.Error != "" {
		// An error that was relayed from another host names the role already.
		prefix := string(h.role) + ": "
		return reply, errors.New(prefix + strings.TrimPrefix(reply.Error, prefix))
	}
	return reply, nil
}
