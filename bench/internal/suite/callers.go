package suite

import (
	"cmp"
	"fmt"
	"strconv"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/workload"
	"github.com/go-rdma/rdma/internal/settings"
)

const (
	maxCallers = 1000
	// callersMark is followed by the number of callers in a workload's name, unless that is one.
	callersMark = "-x"
)

// family is a workload of 64 B messages that any number of callers can do.
type family struct {
	name  trial.WorkloadName
	title string
	shape func(size settings.Size, callers uint) workload.Shape
	// goals are multiples of TCP's rate, for the numbers of callers that should be faster.
	goals map[uint]float64
}

var (
	echoes     = family{"echo-64B", "64 B echo, a connection for each caller", workload.Echo, map[uint]float64{1: 20, 64: 15}}
	unaryCalls = family{"grpc-unary", "gRPC unary, 64 B, one connection", workload.GRPCUnary, map[uint]float64{1: 3.5, 32: 1.5}}
	httpPosts  = family{"http", "HTTP/1.1 keep-alive, 64 B", workload.HTTP, map[uint]float64{1: 5, 32: 2}}
)

func (f family) goal(callers uint) float64 { return cmp.Or(f.goals[callers], trial.NoSlower) }

func (f family) with(callers uint) trial.Workload {
	name, title := f.name, f.title+", 1 caller"
	if callers > 1 {
		name, title = name+trial.WorkloadName(fmt.Sprint(callersMark, callers)), fmt.Sprintf("%s, %d callers", f.title, callers)
	}
	return established(name, title, f.shape(small, callers), f.goal(callers))
}

// WithCallers returns the echo, gRPC and HTTP workloads for a number of callers, as points
// of plots over that number.
func WithCallers(n uint) (all []trial.Workload) {
	for _, f := range []family{echoes, unaryCalls, httpPosts} {
		w := f.with(n)
		w.Callers, w.Plot = n, trial.Plot{File: "callers-" + string(f.name), Title: f.title, Axis: trial.RateOverCallers}
		all = append(all, w)
	}
	return all
}

// ParseCallers reads a number of callers.
func ParseCallers(text string) (uint, error) {
	n, err := strconv.ParseUint(text, 10, 16)
	if err != nil || n < 1 || n > maxCallers {
		return 0, fmt.Errorf("%q is not a whole number from 1 to %d", text, maxCallers)
	}
	return uint(n), nil
}
