// Package operator finds the processes that use the library, and calls them.
package operator

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/status"
)

// PID names a process as the tool sees it.
type PID int32

// Request is what a process is asked.
type Request struct {
	Verb       status.Verb
	Transports []string // to drain or resume
	Timeout    time.Duration
}

// Result is the outcome of a call.
type Result struct {
	PID     PID
	Program string
	Report  *status.Report // of a Summary or Details
	Moving  int
	Err     error
}

var errSilent = errors.New("it does not use rdmanet, has RDMANET_TRANSPORTS=tcp, or has no connection or listener just now")

const (
	// maxAnswer is enough for half a million connections.
	maxAnswer = 256 << 20
	// maxCalls is how many stopped processes take only one timeout in all.
	maxCalls = 64
)

// Call asks one process.
func Call(ctx context.Context, pid PID, r Request) Result {
	p, err := new(finder).find(pid)
	if err != nil {
		return Result{PID: pid, Err: err}
	}
	return p.call(ctx, r)
}

// Exists reports whether there is such a process, whether or not it answers.
func Exists(pid PID) bool {
	_, err := new(finder).find(pid)
	return err == nil
}

// CallAll asks every process that has a socket for it. The results are in the order of their PIDs.
func CallAll(ctx context.Context, r Request) ([]Result, error) {
	all, err := new(finder).findAll()
	if err != nil {
		return nil, err
	}
	results := make([]Result, len(all))
	var calls errgroup.Group
	calls.SetLimit(maxCalls)
	for i, p := range all {
		calls.Go(func() error {
			results[i] = p.call(ctx, r)
			return nil
		})
	}
	_ = calls.Wait() // none fails
	slices.SortFunc(results, func(a, b Result) int { return cmp.Compare(a.PID, b.PID) })
	return slices.DeleteFunc(results, func(r Result) bool { return errors.Is(r.Err, errSilent) }), nil
}

func (p *process) call(ctx context.Context, r Request) Result {
	result := Result{PID: p.pid, Program: p.program}
	c, err := p.dial()
	if err != nil {
		result.Err = err
		return result
	}
	defer c.Close()
	ctx, cancel := context.WithTimeout(ctx, r.Timeout)
	defer cancel()
	defer context.AfterFunc(ctx, func() { _ = c.Close() })()
	answer, asked, err := exchange(c, r)
	wantsReport := r.Verb == status.Summary || r.Verb == status.Details
	switch {
	case err != nil && ctx.Err() != nil && p.stopped:
		err = errors.New("it is stopped; `kill -CONT` lets it go on")
	case err != nil && ctx.Err() != nil:
		err = fmt.Errorf("it has not answered in %v; it may be frozen, overloaded or out of descriptors, or raise --timeout", r.Timeout)
	case err != nil:
		err = fmt.Errorf("it has closed its last connection or exited, or its answer makes no sense: %w", err)
	case answer.Error != "":
		result.Err = errors.New(answer.Error)
		return result
	case wantsReport && answer.Report == nil:
		err = errors.New("its answer has no report")
	default:
		result.Report, result.Moving = answer.Report, answer.Moving
	}
	if result.Err = err; err != nil && asked && !wantsReport {
		result.Err = fmt.Errorf("%w; it has the order, so look at `rdmanet status`", err)
	}
	return result
}

// exchange also reports whether it has sent the request.
func exchange(c *net.UnixConn, r Request) (a status.Answer, asked bool, err error) {
	in := json.NewDecoder(io.LimitReader(c, maxAnswer))
	if err := in.Decode(&a); err != nil || a.Error != "" {
		return a, false, err
	}
	if _, err := fmt.Fprintln(c, r.Verb, strings.Join(r.Transports, " ")); err != nil {
		return a, false, err
	}
	err = in.Decode(&a)
	return a, true, err
}
