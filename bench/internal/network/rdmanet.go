package network

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/rdmanet"
)

// RDMANet is the library on both sides. Every connection must get the route's
// transport, and keep it.
var RDMANet = Network{Name: "rdmanet", Listen: listen, Dial: dial, Audit: audit}

// Established is RDMANet for workloads on open connections. By default a dial waits only briefly
// for its link, and a loaded machine can take longer. Naming the default time for set-up makes it wait.
var Established = Network{Name: RDMANet.Name, Env: waitForLinks(), Listen: listen, Dial: dial, Audit: audit}

const envSetupTimeout = "RDMANET_SETUP_TIMEOUT"

func waitForLinks() map[string]string {
	return map[string]string{envSetupTimeout: cmp.Or(os.Getenv(envSetupTimeout), time.Second.String())}
}

// RDMANetToPlain is the library's dialer and package net's listener.
var RDMANetToPlain = Network{Name: RDMANet.Name, Listen: TCP.Listen, Dial: dialPlain, Audit: TCP.Audit}

// Lenient returns one of the library's networks for short connections, which may take any
// path. Its label is tcp if no byte has taken a link.
func Lenient(n Network) Network {
	return Network{Name: n.Name, Env: n.Env, Listen: listenLeniently, Dial: dialAny, Audit: func(s trial.Setup) (trial.Label, error) {
		if rdmanet.Stats().Transports[s.Transport].BytesWritten == 0 {
			return trial.TCP, nil
		}
		return linkLabel(s), nil
	}}
}

// device is the RDMA device of this process's connections.
var device atomic.Pointer[string]

// Config is the default one, except that shared memory may not stand in for RDMA,
// and that a dial waits for its RDMA link, so that no part of a trial is on TCP.
func Config(s trial.Setup) rdmanet.Config {
	var c rdmanet.Config
	if s.Transport == rdmanet.RDMA {
		c.Transports = []rdmanet.Transport{rdmanet.RDMA, rdmanet.TCP}
		if os.Getenv(envSetupTimeout) == "" { // the field would beat the variable
			c.SetupTimeout = time.Second
		}
	}
	return c
}

func dialAny(s trial.Setup, server trial.Address) (net.Conn, error) {
	d := rdmanet.Dialer{Config: Config(s)}
	return d.Dial("tcp", string(server))
}

func dial(s trial.Setup, server trial.Address) (net.Conn, error) {
	c, err := dialAny(s, server)
	if err != nil {
		return nil, err
	}
	return c, Require(rdmanet.Inspect(c), s.Transport)
}

func dialPlain(_ trial.Setup, server trial.Address) (net.Conn, error) {
	return rdmanet.Dial("tcp", string(server))
}

func listenAny(s trial.Setup) (net.Listener, error) {
	lc := rdmanet.ListenConfig{Config: Config(s)}
	l, err := lc.Listen(context.Background(), "tcp", anyPort(s))
	if err != nil {
		return nil, err
	}
	for _, door := range rdmanet.Stats().ShutDoors {
		if door.Transport == s.Transport {
			l.Close()
			return nil, fmt.Errorf("rdmanet cannot listen on %v: %w", s.Transport, door.Reason)
		}
	}
	return l, nil
}

func listenLeniently(s trial.Setup, _ func(error)) (net.Listener, error) {
	if s.Transport == rdmanet.RDMA {
		rdmanet.Observe(func(e rdmanet.Event) {
			if e.Info.Device != "" {
				device.Store(new(e.Info.Device))
			}
		})
	}
	return listenAny(s)
}

func listen(s trial.Setup, fail func(error)) (net.Listener, error) {
	l, err := listenAny(s)
	return strictListener{l, s.Transport, fail}, err
}

// strictListener fails the trial when it accepts a connection on another transport.
type strictListener struct {
	net.Listener
	want rdmanet.Transport
	fail func(error)
}

func (l strictListener) Accept() (net.Conn, error) {
	c, err := l.Listener.Accept()
	if err != nil {
		return nil, err
	}
	// An HTTP client closes its spare connections, perhaps in the middle of their set-up. The
	// dialer notices any other failure of that. The library of -release may lack ReasonClosed.
	if info := rdmanet.Inspect(c); info.Code != "closed" && info.Code != rdmanet.ReasonSetupFailed {
		if err := Require(info, l.want); err != nil {
			l.fail(err)
		}
	}
	return c, nil
}

// Require returns an error unless a connection is on that transport.
func Require(info rdmanet.Info, want rdmanet.Transport) error {
	switch {
	case info.Transport != want && info.Reason != nil:
		return fmt.Errorf("rdmanet fell back to %v, want %v (%s): %w", info.Transport, want, info.Code, info.Reason)
	case info.Transport != want:
		return fmt.Errorf("rdmanet chose %v, want %v", info.Transport, want)
	case want == rdmanet.RDMA && device.Load() == nil:
		device.Store(new(info.Device))
	}
	return nil
}

func audit(s trial.Setup) (trial.Label, error) {
	for code, n := range rdmanet.Stats().Moves {
		if n > 0 {
			return "", fmt.Errorf("%d of rdmanet's connections moved from %v to tcp (%s)", n, s.Transport, code)
		}
	}
	return linkLabel(s), nil
}

func linkLabel(s trial.Setup) trial.Label {
	switch name := device.Load(); {
	case name != nil:
		return trial.DeviceLabel(*name)
	case s.Transport == rdmanet.RDMA:
		return trial.RDMA
	}
	return trial.SharedMemory
}
