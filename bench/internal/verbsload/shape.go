package verbsload

import (
	"errors"
	"net/netip"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/verbs"
)

// Shape is what the two ends of a connection do, apart from how they wait.
type Shape struct {
	Size     settings.Size // of a message
	Messages uint          // in an operation

	// serve is nil where the server's processor takes no part.
	serve     func(*link) error
	newCaller func(*link) load.Caller
	// verify follows a run, off the clock. It may be nil.
	verify func(*link) error
}

// device is the one that this process's connections are on.
var device atomic.Pointer[verbs.Context]

// On returns the contender that does the work in so many goroutines.
func (s Shape) On(way Way, callers uint) trial.Contender {
	return trial.Contender{
		Name:  way.name,
		Suits: func(r trial.Route) bool { return r.Transport == rdmanet.RDMA },
		Serve: func(setup trial.Setup, fail func(error)) (trial.Address, error) {
			c, err := way.open()
			if err != nil {
				return "", err
			}
			bound, accept, err := c.listen(netip.AddrPortFrom(setup.Host, 0))
			if err == nil {
				go s.serveAll(accept, callers, fail)
			}
			return trial.Address(bound.String()), err
		},
		Connect: func(_ trial.Setup, server trial.Address) (trial.Client, error) {
			remote, err := netip.ParseAddrPort(string(server))
			if err != nil {
				return nil, err
			}
			c, err := way.open()
			if err != nil {
				return nil, err
			}
			return s.newClient(func(p prepare) ([]byte, error) { return c.dial(remote, p) }, callers)
		},
		Audit: func(trial.Setup) (trial.Label, error) {
			d := device.Load()
			if d == nil {
				return "", errors.New("no connection was made")
			}
			return trial.DeviceLabel(d.Name()), nil
		},
	}
}

// contents is what the out of every link starts as.
func (s Shape) contents() []byte { return payload.New(s.Size).Next() }

// serveAll starts work once all connections are made, so that no poller holds
// up the set-up.
func (s Shape) serveAll(accept func(prepare) ([]byte, error), callers uint, fail func(error)) {
	links := make([]*link, callers)
	for i := range links {
		var err error
		if links[i], err = newLink(s.contents(), accept); err != nil {
			fail(err)
			return
		}
	}
	if s.serve == nil {
		return
	}
	for _, l := range links {
		go func() {
			if err := s.serve(l); !errors.Is(err, verbs.ErrDisconnected) {
				fail(err)
			}
		}()
	}
}

// client checks the contents of memory after each run.
type client struct {
	callers trial.Client
	links   []*link
	verify  func(*link) error
}

func (s Shape) newClient(dial func(prepare) ([]byte, error), callers uint) (_ trial.Client, err error) {
	c := &client{verify: s.verify}
	c.callers, err = load.New(callers, func() (load.Caller, error) {
		l, err := newLink(s.contents(), dial)
		if err != nil {
			return nil, err
		}
		c.links = append(c.links, l)
		return s.newCaller(l), nil
	})
	return c, err
}

// Run implements trial.Client.
func (c *client) Run(d time.Duration) (trial.Timing, error) {
	timing, err := c.callers.Run(d)
	for _, l := range c.links {
		if err == nil && c.verify != nil {
			err = c.verify(l)
		}
	}
	return timing, err
}
