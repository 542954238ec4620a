package workload

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/network"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/peer"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/pgas"
)

// The server is one rank. The client's process has the caller and a third, so that
// every hop of a third-party copy goes from one process to the other.
const (
	serverRank pgas.Rank = iota
	callerRank
	thirdRank
	rankCount
)

// Global is what the caller does in a group. It can look at the third rank's memory.
type Global func(caller, third *pgas.Group) (call func() error, err error)

// On returns the contender that does it on TCP, or on the route's transport.
func (work Global) On(name trial.ContenderName, tcp bool) trial.Contender {
	join := func(s trial.Setup, rank pgas.Rank, meeting trial.Address) (*pgas.Group, error) {
		config := pgas.Config{Rank: rank, Size: int(rankCount), Connection: network.Config(s)}
		if config.Root, config.Secret, _ = strings.Cut(string(meeting), " "); tcp {
			config.Connection.Transports = []rdmanet.Transport{rdmanet.TCP}
		}
		return pgas.Join(context.Background(), &config)
	}
	c := trial.Contender{Name: name, Audit: network.RDMANet.Audit}
	if tcp {
		c.Audit = network.TCP.Audit
	}
	c.Serve = func(s trial.Setup, fail func(error)) (trial.Address, error) {
		root, err := peer.FreePort(s.Host)
		meeting := trial.Address(root.String() + " " + rand.Text())
		go func() {
			if _, err := join(s, serverRank, meeting); err != nil {
				fail(err)
			}
		}()
		return meeting, err
	}
	c.Connect = func(s trial.Setup, meeting trial.Address) (trial.Client, error) {
		var (
			groups  [rankCount]*pgas.Group
			joining errgroup.Group
		)
		for _, rank := range []pgas.Rank{callerRank, thirdRank} {
			joining.Go(func() (err error) {
				if groups[rank], err = join(s, rank, meeting); err != nil || tcp {
					return err
				}
				info, err := groups[rank].Inspect(context.Background(), serverRank)
				return errors.Join(err, network.Require(info, s.Transport))
			})
		}
		if err := joining.Wait(); err != nil {
			return nil, err
		}
		return load.New(1, func() (load.Caller, error) {
			call, err := work(groups[callerRank], groups[thirdRank])
			return callerFunc(call), err
		})
	}
	return c
}

func wait(h pgas.Handle) error { return h.Wait(context.Background()) }

// GlobalPut puts a message into the server's starter memory, and waits.
func GlobalPut(size settings.Size) Global {
	return func(g, _ *pgas.Group) (func() error, error) {
		messages := payload.New(size)
		return func() error { return wait(g.Put(g.Starter(serverRank), messages.Next(), pgas.None)) }, nil
	}
}

// fetching has fetch bring a message from the server into the given bytes.
func fetching(g *pgas.Group, into []byte, fetch func() pgas.Handle) (func() error, error) {
	want, probe := bytes.Clone(payload.New(settings.Size(len(into))).Next()), 0
	return func() error {
		probe = (probe + 61) % len(want)
		into[probe] = ^want[probe]
		err := wait(fetch())
		if err == nil && into[probe] != want[probe] {
			return payload.ErrCorrupt
		}
		return err
	}, wait(g.Put(g.Starter(serverRank), want, pgas.None))
}

// GlobalGet gets a message from the server's starter memory, and waits.
func GlobalGet(size settings.Size) Global {
	return func(g, _ *pgas.Group) (func() error, error) {
		into := make([]byte, size)
		return fetching(g, into, func() pgas.Handle { return g.Get(into, g.Starter(serverRank), pgas.None) })
	}
}

// GlobalCopy has the server copy a message to the third rank, and waits.
func GlobalCopy(size settings.Size) Global {
	return func(g, third *pgas.Group) (func() error, error) {
		into, err := third.Local(g.Starter(thirdRank), int(size))
		if err != nil {
			return nil, err
		}
		return fetching(g, into, func() pgas.Handle { return g.Copy(g.Starter(thirdRank), g.Starter(serverRank), int(size), pgas.None) })
	}
}

// GlobalMalloc frees the oldest of 1,000 blocks on the server, and allocates one of another size.
func GlobalMalloc(g, _ *pgas.Group) (func() error, error) {
	var blocks [1000]pgas.Addr
	ctx, i := context.Background(), 0
	return func() (err error) {
		i++
		block := &blocks[i%len(blocks)]
		if *block != 0 {
			err = g.Free(ctx, *block)
		}
		if err == nil {
			*block, err = g.Malloc(ctx, 1+i*761%4099, serverRank)
		}
		return err
	}, nil
}

// MapKeys is the size of the map in GlobalMap. They look as those of redis-benchmark.
const MapKeys = 2000

// MapStep is one operation on the i-th key, whose value is i.
type MapStep func(m *pgas.Map[string, int], key string, i int) error

// GlobalMap goes round the keys of a map on the server.
func GlobalMap(step MapStep) Global {
	return func(g, _ *pgas.Group) (func() error, error) {
		m, err := pgas.NewMap[string, int](context.Background(), g, serverRank)
		keys := make([]string, MapKeys)
		for i := 0; err == nil && i < len(keys); i++ {
			keys[i] = fmt.Sprintf("key:%012d", i)
			err = MapStore(m, keys[i], i)
		}
		i := 0
		return func() error {
			i = (i + 761) % len(keys)
			return step(m, keys[i], i)
		}, err
	}
}

func expect(want int) func(int, bool, error) error {
	return func(got int, ok bool, err error) error {
		if err == nil && (!ok || got != want) {
			return payload.ErrCorrupt
		}
		return err
	}
}

// MapLoad looks the key up.
func MapLoad(m *pgas.Map[string, int], key string, i int) error {
	return expect(i)(m.Load(context.Background(), key))
}

// MapStore sets its value.
func MapStore(m *pgas.Map[string, int], key string, i int) error {
	return m.Store(context.Background(), key, i)
}

// MapReinsert deletes the key and stores it again.
func MapReinsert(m *pgas.Map[string, int], key string, i int) error {
	return errors.Join(expect(i)(m.Delete(context.Background(), key)), MapStore(m, key, i))
}
