package pgas_test

import (
	"context"
	"errors"
	"io"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/pgas"
)

func TestOnlyMembersJoin(t *testing.T) {
	leak.Check(t)
	configs := configsFor(t, 2, pgas.Config{})
	var founding tasks.Group
	founding.Go(func() {
		_, errs := joinHere(t, configs[0])
		assert.NoError(t, errs[0])
	})
	refused := func(c pgas.Config, why string) {
		_, err := pgas.Join(t.Context(), &c)
		assert.ErrorIs(t, err, pgas.ErrRefused)
		assert.ErrorContains(t, err, why)
	}
	stranger, larger := configs[1], configs[1]
	stranger.Secret, larger.Size = "a guess", 3
	refused(stranger, "secrets differ")
	refused(larger, "sizes differ")
	silent, noisy := must(net.Dial("tcp", configs[0].Root)), must(net.Dial("tcp", configs[0].Root))
	defer silent.Close()
	defer noisy.Close()
	must(noisy.Write(payload(1, 200)))
	_, _ = io.Copy(io.Discard, noisy)

	groups, errs := joinHere(t, configs[1])
	founding.Wait()
	require.NoError(t, errs[0])
	configs[1].Timeout = 200 * time.Millisecond
	refused(configs[1], "joined already")
	assert.NoError(t, groups[0].Put(groups[0].Starter(0), []byte{1}, pgas.None).Wait(t.Context()))
}

func TestJoinNamesWhoIsMissing(t *testing.T) {
	leak.Check(t)
	configs := configsFor(t, 4, pgas.Config{JoinTimeout: time.Second})
	_, errs := joinHere(t, configs[0], configs[2])
	assert.ErrorContains(t, errs[0], "[1 3]")
	assert.ErrorIs(t, errs[1], context.DeadlineExceeded)

	configs[1].JoinTimeout = 20 * time.Millisecond
	_, errs = joinHere(t, configs[1])
	assert.ErrorContains(t, errs[0], "rank 0 has not come")
}

func TestJoinNoticesThatRankZeroHasGone(t *testing.T) {
	leak.Check(t)
	configs := configsFor(t, 3, pgas.Config{Timeout: 2 * time.Second})
	configs[0].JoinTimeout = time.Second
	_, errs := joinHere(t, configs[:2]...)
	names(t, 0, errs[1])
}

func TestJoinAgainAtTheSameRoot(t *testing.T) {
	leak.Check(t)
	var all tasks.Group
	for _, config := range configsFor(t, 4, pgas.Config{JoinTimeout: testnet.Patience}) {
		all.Go(func() {
			for range 5 {
				g, err := pgas.Join(t.Context(), &config)
				if !assert.NoError(t, err) {
					return
				}
				if assert.NoError(t, g.Barrier(t.Context())); g.Rank() == 0 {
					time.Sleep(10 * time.Millisecond) // the others meet the old group
				}
				assert.NoError(t, g.Close())
			}
		})
	}
	all.Wait()
}

func TestAnInterruptedBarrierGoesOn(t *testing.T) {
	groups := groupHere(t, 3, pgas.Config{})
	for _, g := range groups[:2] {
		brief, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
		assert.ErrorIs(t, g.Barrier(brief), context.DeadlineExceeded)
		cancel()
	}
	onAll(groups, func(g *pgas.Group) { assert.NoError(t, errors.Join(g.Barrier(t.Context()), g.Barrier(t.Context()))) })
}

func TestRanksConnectOnFirstUse(t *testing.T) {
	g := groupHere(t, 4, pgas.Config{})[3]
	assert.Equal(t, 1, g.Stats().Outgoing, "to its parent")
	require.NoError(t, g.Put(g.Starter(2), []byte{1}, pgas.None).Wait(t.Context()))
	assert.Equal(t, 2, g.Stats().Outgoing)
}

// Every rank has every other copy to a third, all at once, with room for very few connections.
func TestFewConnectionsServeManyRanks(t *testing.T) {
	const size = 7
	for limit, transport := range map[int]rdmanet.Transport{1: rdmanet.TCP, 2: rdmanet.SharedMemory} {
		t.Run(transport.String(), func(t *testing.T) {
			if transport != rdmanet.TCP {
				testnet.SharedMemory(t)
			}
			onAll(groupHere(t, size, pgas.Config{MaxConnections: limit, Connection: testnet.Config(transport)}), func(g *pgas.Group) {
				m := member{Group: g, ctx: t.Context()}
				assert.Equal(t, transport, must(g.Inspect(m.ctx, m.next(1))).Transport)
				mine := must(g.Local(g.Starter(g.Rank()), 8*(size+1)))
				copy(mine, payload(int(g.Rank()), 8))
				m.barrier()
				for n := range size {
					from := m.next(n)
					g.Copy(g.Starter(m.next(3)).Add(8+8*int(from)), g.Starter(from), 8, pgas.None)
				}
				m.barrier()
				for from, got := range slices.Collect(slices.Chunk(mine[8:], 8)) {
					assert.Equal(t, payload(from, 8), got)
				}
				m.barrier()
			})
		})
	}
}

func TestARankWithoutRoomIsNotLost(t *testing.T) {
	const timeout = time.Second
	groups := groupHere(t, 3, pgas.Config{MaxConnections: 1, Timeout: timeout})
	release := groups[1].Occupy(0)
	put := groups[2].Put(groups[2].Starter(0), []byte{1}, pgas.None)
	time.Sleep(timeout * 3 / 2)
	assert.False(t, put.Done())
	release()
	assert.NoError(t, put.Wait(t.Context()))
}

func TestConnectionsStayBounded(t *testing.T) {
	const size, limit = 9, 2
	testnet.SharedMemory(t)
	groups := groupHere(t, size, pgas.Config{MaxConnections: limit})
	onAll(groups, func(g *pgas.Group) {
		for r := range pgas.Rank(size) {
			assert.NoError(t, g.Put(g.Starter(r), []byte{1}, pgas.None).Wait(t.Context()))
		}
	})
	// The process holds both ends of each.
	assert.Eventually(t, func() bool {
		open := rdmanet.Stats().Transports[rdmanet.SharedMemory].Open
		return open > 0 && open <= 2*size*limit
	}, testnet.Patience, time.Millisecond)
}

func TestAnotherVersionIsRefused(t *testing.T) {
	leak.Check(t)
	config := configsFor(t, 2, pgas.Config{Connection: testnet.Config(rdmanet.TCP)})[1]
	l := must(net.Listen("tcp", config.Root))
	defer l.Close()
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			_, _ = c.Write(pgas.ChallengeOfAnotherVersion())
			_ = c.Close()
		}
	}()
	_, err := pgas.Join(t.Context(), &config)
	assert.ErrorIs(t, err, pgas.ErrRefused)
	assert.ErrorContains(t, err, "all ranks must be upgraded together")
}

func TestAnotherByteOrderIsRefused(t *testing.T) {
	groups := groupHere(t, 2, pgas.Config{})
	assert.ErrorContains(t, groups[1].ProbeInOtherByteOrder(0), "differ in byte order")
}
