package network

import (
	"net"
	"slices"
	"sync"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/rdmanet"
)

// Background is the library in background mode on both sides. Every connection must have
// the route's transport by the end of the warm-up, and keep it.
var Background = Network{
	Name: "rdmanet-background",
	Env:  map[string]string{"RDMANET_UPGRADE": "background"},
	Listen: func(s trial.Setup, _ func(error)) (net.Listener, error) {
		l, err := listenAny(s)
		return watchedListener{l}, err
	},
	Dial:  func(s trial.Setup, server trial.Address) (net.Conn, error) { return watch(dialAny(s, server)) },
	Ready: allLinked,
	Audit: func(s trial.Setup) (trial.Label, error) {
		if err := allLinked(s); err != nil {
			return "", err
		}
		return audit(s)
	},
}

// watched has the connections of this process that must get links.
var watched struct {
	sync.Mutex
	conns []net.Conn
}

func watch(c net.Conn, err error) (net.Conn, error) {
	if err == nil {
		watched.Lock()
		defer watched.Unlock()
		watched.conns = append(watched.conns, c)
	}
	return c, err
}

type watchedListener struct{ net.Listener }

func (l watchedListener) Accept() (net.Conn, error) { return watch(l.Listener.Accept()) }

func allLinked(s trial.Setup) error {
	watched.Lock()
	defer watched.Unlock()
	for _, c := range slices.Backward(watched.conns) { // the newest is the likeliest to have no link
		if err := Require(rdmanet.Inspect(c), s.Transport); err != nil {
			return err
		}
	}
	return nil
}
