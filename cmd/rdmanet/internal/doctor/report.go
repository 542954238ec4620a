package doctor

import (
	"slices"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/rdmanet"
)

// Report is the outcome of an examination. Its JSON names and values stay for good.
type Report struct {
	// Status is the worst of the findings.
	Status Status `json:"status"`
	// Transports lists those that carried a connection.
	Transports []rdmanet.Transport `json:"transports"`
	Findings   []Finding           `json:"findings"`
}

// Finding is the outcome of one check.
type Finding struct {
	Check  Check  `json:"check"`
	Status Status `json:"status"`
	// Subject names the variable, device, port, file or transport, if there is one.
	Subject string `json:"subject,omitempty"`
	Detail  string `json:"detail"`
	// Code is the reason that connections would give.
	Code reason.Code `json:"code,omitempty"`
	// Fix is a shell command. Every finding that is not OK has one.
	Fix string `json:"fix,omitempty"`
}

// Status grades a finding.
type Status string

// The grades.
const (
	OK   Status = "ok"
	Warn Status = "warn" // something is absent, switched off or slower than it could be
	Fail Status = "fail" // something that the host has does not work, or no allowed transport does
)

// Check names what a finding is about.
type Check string

// The checks, in the order of a report.
const (
	Build       Check = "build"
	Variables   Check = "variables"
	Libraries   Check = "libraries"
	Providers   Check = "providers"
	Device      Check = "device"
	Port        Check = "port"
	GIDs        Check = "gids"
	MTU         Check = "mtu"
	Permissions Check = "permissions"
	Memlock     Check = "memlock"
	Connection  Check = "connection"
)

func (r *Report) add(f Finding) {
	grades := []Status{OK, Warn, Fail}
	if slices.Index(grades, f.Status) > slices.Index(grades, r.Status) {
		r.Status = f.Status
	}
	r.Findings = append(r.Findings, f)
}

func (r *Report) ok(check Check, subject, detail string) {
	r.add(Finding{Check: check, Status: OK, Subject: subject, Detail: detail})
}
