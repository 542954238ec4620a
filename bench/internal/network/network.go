// Package network has the contenders that offer a net.Conn.
package network

import (
	"fmt"
	"net"
	"net/netip"
	"os"

	"github.com/go-rdma/rdma/bench/internal/trial"
)

// Network is a way to listen and dial. Its connections are never wrapped, since
// stacks treat some types specially. Fields that trial.Contender has too mean the same.
type Network struct {
	Name       trial.ContenderName
	Suits      func(trial.Route) bool
	Installed  func() error
	OneProcess bool
	Env        map[string]string
	Listen     func(s trial.Setup, fail func(error)) (net.Listener, error)
	Dial       func(s trial.Setup, server trial.Address) (net.Conn, error)
	Ready      func(trial.Setup) error
	Audit      func(trial.Setup) (trial.Label, error)
}

// TCP is package net's TCP.
var TCP = Network{
	Name:   "tcp",
	Listen: func(s trial.Setup, _ func(error)) (net.Listener, error) { return net.Listen("tcp", anyPort(s)) },
	Dial:   func(_ trial.Setup, a trial.Address) (net.Conn, error) { return net.Dial("tcp", string(a)) },
	Audit:  func(trial.Setup) (trial.Label, error) { return trial.TCP, nil },
}

// Unix is package net's Unix stream socket.
var Unix = Network{
	Name:  "unix",
	Suits: func(r trial.Route) bool { return !r.Remote },
	Listen: func(trial.Setup, func(error)) (net.Listener, error) {
		return net.Listen("unix", fmt.Sprintf("@rdmanet-bench-%d", os.Getpid()))
	},
	Dial:  func(_ trial.Setup, a trial.Address) (net.Conn, error) { return net.Dial("unix", string(a)) },
	Audit: func(trial.Setup) (trial.Label, error) { return trial.Unix, nil },
}

func anyPort(s trial.Setup) string { return netip.AddrPortFrom(s.Host, 0).String() }
