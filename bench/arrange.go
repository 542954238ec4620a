package main

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"slices"
	"strings"

	"github.com/go-rdma/rdma/bench/internal/host"
	"github.com/go-rdma/rdma/bench/internal/report"
	"github.com/go-rdma/rdma/bench/internal/runner"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/testkit/lab/site"
	"github.com/go-rdma/rdma/rdmanet"
)

// arrange finds the server's host and the contenders that can run, for the plan,
// and notes in the report what is left out.
func arrange(ctx context.Context, o *options, plan *runner.Plan, r *report.Report) (err error) {
	if plan.Server, plan.Address, err = findServer(ctx, o); err != nil {
		return err
	}
	var peerLacks map[trial.ContenderName]string
	if plan.Route.Remote {
		survey, err := host.Survey(ctx, plan.Server)
		if err != nil {
			return fmt.Errorf("-peer %s does not answer as \"bench serve\" does: %w", o.peer, err)
		}
		r.Peer, peerLacks = &survey.Machine, survey.Lacks
	}

	leaveOut := func(c trial.Contender) bool {
		var why error
		switch named := slices.Contains(o.contenders, c.Name); {
		case !named && (o.contenders != nil || !c.RunsOn(plan.Route)):
			return true
		case !c.RunsOn(plan.Route) && plan.Route.Remote:
			why = fmt.Errorf("it does not run with -peer and -transport %v", o.transport)
		case !c.RunsOn(plan.Route):
			why = fmt.Errorf("it does not run with -transport %v", o.transport)
		case peerLacks[c.Name] != "":
			why = fmt.Errorf("on the server, %s", peerLacks[c.Name])
		case c.Installed != nil:
			why = c.Installed()
		}
		if note := fmt.Sprintf("Without %s: %v.", c.Name, why); why != nil && !slices.Contains(r.Notes, note) {
			r.Notes = append(r.Notes, note)
		}
		return why != nil
	}
	for _, w := range o.workloads {
		if w.Contenders = slices.DeleteFunc(slices.Clone(w.Contenders), leaveOut); len(w.Contenders) > 0 {
			plan.Workloads = append(plan.Workloads, w)
		}
	}
	if len(plan.Workloads) == 0 {
		problem := "nothing to run: the chosen workloads have the contenders " + join(contenderNames(o.workloads)) + "."
		return errors.New(strings.Join(append([]string{problem}, r.Notes...), " "))
	}
	return nil
}

func findServer(ctx context.Context, o *options) (host.Host, netip.Addr, error) {
	switch {
	case o.peer != "":
		remote, err := host.Reach(ctx, o.peer)
		if err != nil {
			return nil, netip.Addr{}, fmt.Errorf("-peer %s: %w", o.peer, err)
		}
		return remote, remote.Addr(), nil
	case o.transport == rdmanet.RDMA:
		address, err := site.DeviceAddr()
		if err != nil {
			return nil, netip.Addr{}, fmt.Errorf("-transport rdma: %w", err)
		}
		return host.Local{}, address, nil
	}
	return host.Local{}, netip.MustParseAddr("127.0.0.1"), nil
}
