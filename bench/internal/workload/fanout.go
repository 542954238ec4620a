package workload

import (
	"net"
	"net/http"
	"os"
	"sync/atomic"

	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/network"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// Dials counts the connections that a FanOut server in this process has accepted.
var Dials atomic.Uint64

// FanOut is HTTP in bursts of concurrent requests, by a client that dials and keeps
// connections as it sees fit. An operation is one burst.
func FanOut(size settings.Size, requests uint, n network.Network, newClient func() *http.Client) trial.Contender {
	c := Shape{serve: func(l net.Listener) error {
		server := http.Server{Handler: echoHandler(size), ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateNew {
				Dials.Add(1)
			}
		}}
		return server.Serve(l)
	}}.On(n)
	c.Connect = func(_ trial.Setup, server trial.Address) (trial.Client, error) {
		// These clients would send their requests to a proxy that the environment names.
		if err := os.Setenv("NO_PROXY", "*"); err != nil {
			return nil, err
		}
		client, posters := newClient(), make(burst, requests)
		for i := range posters {
			posters[i] = &poster{client: client, url: "http://" + string(server), messages: payload.New(size)}
		}
		return load.New(1, func() (load.Caller, error) { return posters, nil })
	}
	return c
}

type burst []*poster

func (b burst) Call() error {
	var group errgroup.Group
	for _, p := range b {
		group.Go(p.Call)
	}
	return group.Wait()
}
