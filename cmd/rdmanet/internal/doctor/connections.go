package doctor

import (
	"slices"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/rdmanet"
)

func (f *facts) checkConnections(r *Report) {
	for _, t := range f.trials {
		finding := Finding{Check: Connection, Status: OK, Subject: t.transport.String(), Detail: "carried data both ways"}
		if t.why != nil {
			finding.Status, finding.Code = f.gravityOf(t), t.why.Code
			finding.Detail, finding.Fix = t.why.Cause.Error(), fixFor(t, r.Findings)
		} else if !slices.Contains(r.Transports, t.transport) {
			r.Transports = append(r.Transports, t.transport)
		}
		if t.device != "" {
			finding.Detail = "on " + t.device + ", " + finding.Detail
		}
		r.add(finding)
	}
}

func (f *facts) gravityOf(t trial) Status {
	switch {
	case t.why.Code != reason.Disabled && !slices.ContainsFunc(f.trials, func(other trial) bool { return other.why == nil }):
		return Fail // it is allowed, and no other makes up for it
	case t.transport == rdmanet.RDMA:
		return f.gravity()
	case t.why.Code == reason.Disabled || t.why.Code == reason.Unsupported:
		return Warn
	}
	return Fail
}

// fixFor returns the fix of the earlier finding that explains a failed trial, or
// else the next step to take.
func fixFor(t trial, earlier []Finding) string {
	code := t.why.Code
	switch code {
	case reason.Disabled:
		return "unset RDMANET_TRANSPORTS"
	case reason.Busy:
		return "ulimit -n $(ulimit -Hn)"
	}
	if t.transport != rdmanet.RDMA && code != reason.Unsupported {
		return "sudo ip link set dev lo up  # and let a sandbox pass Unix and netlink sockets and memfd_create"
	}
	// A missing provider or device file shows under several codes.
	blocks := func(f Finding) bool { return f.Status == Fail && (f.Check == Providers || f.Check == Permissions) }
	same := func(f Finding) bool { return f.Code == code && f.Check != Connection }
	if i := slices.IndexFunc(earlier, blocks); i >= 0 && (code == reason.NoDevice || code == reason.NoRoute) {
		return earlier[i].Fix
	}
	if i := slices.IndexFunc(earlier, same); i >= 0 {
		return earlier[i].Fix
	}
	switch code {
	case reason.NoRoute:
		return "sudo ip address add ADDRESS/PREFIX dev INTERFACE  # on InfiniBand, after modprobe ib_ipoib"
	case reason.Memlock:
		return raiseMemlock
	}
	return "ibv_devinfo -v  # " + code.Remedy()
}
