package setup

import (
	"errors"
	"net"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// limit gives a side a budget for rings, and requires it back when the test ends.
func (s *side) limit(t *testing.T, bytes settings.Size) *budget.Budget {
	b := budget.Rings(bytes)
	if card, ok := s.Transport.(*rdma.Transport); ok {
		card.Rings = b
	} else {
		s.Transport = shm.Transport{Budget: b}
	}
	t.Cleanup(func() { eventually(t, "all is given back", func() bool { return b.Left() == bytes }) })
	return b
}

func TestBusyStreamsGetTheLinksOfIdleOnes(t *testing.T) {
	for _, short := range []string{"client", "server"} {
		t.Run(short, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				map[string]*side{"client": r.client, "server": r.server}[short].limit(t, 400*settings.KiB)
				r.listen()
				var linked, without [][2]net.Conn
				for len(without) < 3 {
					ends := [2]net.Conn{r.dial(r.address()), r.accept()}
					if info := rdmanet.Inspect(ends[0]); info.Transport == rdmanet.TCP {
						require.Equal(t, rdmanet.ReasonMemory, info.Code, info.Reason)
						without = append(without, ends)
					} else {
						linked = append(linked, ends)
					}
				}
				require.Greater(t, len(linked), 2)

				r.requireCarried(without[0][1], without[0][0])
				var gaveUp [2]net.Conn
				for _, ends := range linked {
					if info := rdmanet.Inspect(ends[0]); info.Moved {
						assert.Equal(t, rdmanet.ReasonMemory, info.Code, info.Reason)
						gaveUp = ends
					}
				}
				require.NotNil(t, gaveUp[0], "an idle stream has given its link up")
				r.requireCarried(gaveUp[0], gaveUp[1])
				for _, ends := range without[1:] {
					assert.Equal(t, rdmanet.ReasonMemory, rdmanet.Inspect(ends[0]).Code, "one that stays idle asks for none")
				}
				for _, ends := range append(linked, without...) {
					requireExchange(t, ends[0], ends[1])
				}
			})
		})
	}
}

func TestNewDialsLeaveABusyStreamTheMemoryThatWasFreedForIt(t *testing.T) {
	for _, short := range []string{"client", "server"} {
		t.Run(short, func(t *testing.T) {
			r := shmRig(t)
			s := map[string]*side{"client": r.client, "server": r.server}[short]
			rings := s.limit(t, 400*settings.KiB)
			s.engine.Timing.Retry = time.Second
			r.listen()
			var ends [2]net.Conn
			for ends[0] == nil || rdmanet.Inspect(ends[0]).Transport != rdmanet.TCP {
				ends = [2]net.Conn{r.dial(r.address()), r.accept()}
			}
			time.Sleep(s.engine.Timing.Retry / 4) // which makes all of them idle, and not only the first
			full, began := rings.Left(), time.Now()
			r.requireCarried(ends[0], ends[1])
			eventually(t, "two links have gone for the one", func() bool { return rings.Left() > full })
			// On a slow machine the time for which it is kept may be over.
			if info := rdmanet.Inspect(r.dial(r.address())); time.Since(began) < s.engine.Timing.Retry {
				assert.Equal(t, rdmanet.ReasonMemory, info.Code)
			}
			r.accept()
			eventually(t, "later dials get it", func() bool {
				c := r.dial(r.address())
				r.accept()
				return rdmanet.Inspect(c).Transport == rdmanet.SharedMemory
			})
		})
	}
}

func TestRingsCountUntilTheyHaveBeenRead(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		const limit = 8 * settings.MiB
		rings := r.server.limit(t, limit)
		r.listen()
		client, server := r.dial(r.address()), r.accept()
		r.requireCarried(client, server)
		payload := testnet.Payload{Seed: 1, Size: 1000}
		require.NoError(t, payload.Send(client))
		defer rdmanet.Resume(rdmanet.Inspect(client).Transport)
		rdmanet.Drain(rdmanet.Inspect(client).Transport)
		eventually(t, "nothing is pinned", func() bool { return r.server.pinned() == 0 })
		assert.Never(t, func() bool { return rings.Left() == limit }, 100*time.Millisecond, time.Millisecond)
		require.NoError(t, errors.Join(payload.Verify(server), payload.Send(client), payload.Verify(server)))
		eventually(t, "the rings are given back", func() bool { return rings.Left() == limit })
	})
}

func TestRingsGrowOnlyAsFarAsTheBudgetAllows(t *testing.T) {
	r := shmRig(t)
	const limit = 200 * settings.KiB
	rings := r.client.limit(t, limit)
	r.listen()
	var pairs [4][2]net.Conn
	for i := range pairs {
		pairs[i] = [2]net.Conn{r.dial(r.address()), r.accept()}
		r.requireCarried(pairs[i][0], pairs[i][1])
	}
	small, before := rings.Left(), rdmanet.Stats().Transports[rdmanet.SharedMemory]
	var streams errgroup.Group
	var least atomic.Int64
	least.Store(int64(small))
	for seed, ends := range pairs {
		payload := testnet.Payload{Seed: uint64(seed), Size: 4 << 20}
		streams.Go(func() error { return payload.Send(ends[0]) })
		streams.Go(func() error {
			return payload.Verify(readerFunc(func(p []byte) (int, error) {
				least.Store(min(least.Load(), int64(rings.Left())))
				return ends[1].Read(p)
			}))
		})
	}
	require.NoError(t, streams.Wait())
	assert.Less(t, least.Load(), int64(small), "rings have grown")
	assert.GreaterOrEqual(t, least.Load(), int64(0))
	assert.Greater(t, rdmanet.Stats().Transports[rdmanet.SharedMemory].BytesRead, before.BytesRead+4<<20)
	require.Eventually(t, func() bool { return rings.Left() == small }, testnet.Patience, time.Millisecond, "and shrink again")
}
