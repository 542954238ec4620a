package pgas_test

import (
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/pgas"
)

const victim = 3

// disasters are scenarios after which the group is not whole.
var disasters = map[string]func(member){
	"LoseRank":     testLoseRank,
	"MissRankZero": func(m member) { names(m, 0, errOf(m.Malloc(m.ctx, 1, 0))) },
	"MissOnlyTheVictim": func(m member) {
		names(m, victim, errOf(m.Malloc(m.ctx, 1, victim)))
		for r := range pgas.Rank(victim) {
			must(m.Malloc(m.ctx, 1, r))
		}
	},
}

func names(t assert.TestingT, rank pgas.Rank, err error) {
	assert.ErrorIs(t, err, pgas.ErrRankLost)
	var lost *pgas.LostError
	if assert.ErrorAs(t, err, &lost) {
		assert.Equal(t, rank, lost.Rank, "%v", err)
	}
}

// The victim is ended in the middle of changing its own table and others' containers.
func testLoseRank(m member) {
	theirs, _ := shared(m, func() (*pgas.Map[int, int], error) { return pgas.NewMap[int, int](m.ctx, m.Group, victim) }, pgas.OpenMap)
	ours, _ := shared(m, func() (*pgas.Map[int, int], error) { return pgas.NewMap[int, int](m.ctx, m.Group, 0, 1, 2) }, pgas.OpenMap)
	queue, _ := shared(m, func() (*pgas.Deque[int], error) { return pgas.NewDeque[int](m.ctx, m.Group, 1) }, pgas.OpenDeque)
	increment := func(old int, _ bool) int { return old + 1 }
	round := func() error {
		_, _, popped := queue.PopFront(m.ctx)
		if err := errors.Join(popped, queue.PushBack(m.ctx, 1), errOf(ours.Update(m.ctx, 0, increment))); err != nil {
			assert.EqualValues(m, victim, m.Rank(), "what does not depend on the victim goes on: %v", err)
			return err
		}
		return errOf(theirs.Update(m.ctx, 0, increment))
	}
	check(round())
	m.barrier()
	fmt.Println("running")
	var err error
	if m.Rank() == 0 {
		err = m.Barrier(m.ctx)
	}
	for err == nil {
		err = round()
	}
	if names(m, victim, err); m.Rank() == victim { // it was only stopped
		names(m, victim, m.Barrier(m.ctx))
		return
	}

	other := m.Starter((m.Rank() + 1) % victim)
	names(m, victim, m.Copy(m.Starter(victim), other, 8, pgas.None).Wait(m.ctx))
	names(m, victim, m.Copy(other, m.Starter(victim), 8, pgas.None).Wait(m.ctx))
	names(m, victim, pgas.WordAt[int64](m.Group, m.Starter(victim)).Add(1, pgas.None).Wait(m.ctx))
	names(m, victim, errOf(m.Malloc(m.ctx, 1, victim)))
	names(m, victim, errOf(pgas.NewSet[int](m.ctx, m.Group)))
	names(m, victim, m.Barrier(m.ctx))
	for range 10 {
		names(m, victim, round())
	}
}

func loseRank(t *testing.T, members []*lab.Process, lose func()) {
	play(t, members, "Transports")
	for _, p := range members {
		p.Send(t, "LoseRank")
	}
	for _, p := range members {
		require.Equal(t, "running", p.Line(t))
	}
	lose()
	for _, p := range slices.Delete(slices.Clone(members), victim, victim+1) {
		require.Equal(t, "ok", p.Line(t))
	}
}

func (l layout) killRank(t *testing.T) {
	members := l.start(t, testnet.Patience)
	loseRank(t, members, members[victim].Kill)
}

func TestKilledRankIsNamed(t *testing.T) {
	for _, transports := range []string{"shm,tcp", "tcp"} {
		t.Run(transports, func(t *testing.T) { local(t, transports).killRank(t) })
	}
}

func TestRDMAKilledRankIsNamed(t *testing.T) { spread(t).killRank(t) }

// The one rank on the other host finds all others silent, while they have no use for it.
func TestRDMAARankThatWasCutOffEvictsNobody(t *testing.T) {
	here, peer := lab.Guests(t)
	members := layout{[ranks]lab.Host{here, here, here, peer}, "shm,rdma,tcp"}.start(t, 5*time.Second)
	play(t, members, "Transports")
	time.Sleep(2 * time.Second) // in which the last pings are answered
	mend := peer.CutAll(t)
	play(t, members[victim:], "MissRankZero")
	mend()
	play(t, members[:victim], "MissOnlyTheVictim")
}

// Most ranks of this tree have never spoken to the one that leaves.
func TestEveryRankOfABarrierNamesTheLostOne(t *testing.T) {
	for _, gone := range []pgas.Rank{0, 2, 22} {
		t.Run(fmt.Sprint(gone), func(t *testing.T) {
			onAll(groupHere(t, 23, pgas.Config{}), func(g *pgas.Group) {
				defer g.Close()
				if assert.NoError(t, g.Barrier(t.Context())); g.Rank() != gone {
					names(t, gone, g.Barrier(t.Context()))
				}
			})
		})
	}
}

func TestCloseEndsWhatWaits(t *testing.T) {
	g := groupHere(t, 2, pgas.Config{})[0]
	table := must(pgas.NewMap[int, int](t.Context(), g))
	errs := make(chan error)
	for _, step := range []func() error{
		func() error { return g.Barrier(t.Context()) },
		func() error { return g.Copy(g.Starter(1), g.Starter(0), 64<<10, pgas.All).Wait(t.Context()) },
		func() error { return errOf(table.Update(t.Context(), 1, func(n int, _ bool) int { return n + 1 })) },
		func() error { return errOf(table.Len(t.Context())) },
	} {
		go func() {
			err := step()
			for err == nil {
				err = step()
			}
			errs <- err
		}()
	}
	for got(table.Load(t.Context(), 1)).Value < 100 {
		runtime.Gosched()
	}
	require.NoError(t, errors.Join(g.Close(), g.Close()))
	for range 4 {
		assert.ErrorIs(t, <-errs, pgas.ErrClosed)
	}
	assert.ErrorIs(t, errOf(g.Local(g.Starter(0), 1)), pgas.ErrClosed)
}

func TestOverwrittenContainersGiveErrors(t *testing.T) {
	groups := groupHere(t, 2, pgas.Config{})
	g, ctx := groups[0], t.Context()
	block := must(g.Malloc(ctx, 16, 1))
	table, queue := must(pgas.NewMap[int, int](ctx, g, 1)), must(pgas.NewDeque[string](ctx, g, 1))
	require.NoError(t, errors.Join(table.Store(ctx, 1, 1), queue.PushBack(ctx, "a")))
	require.NoError(t, g.Put(block, payload(1, 4<<10), pgas.None).Wait(ctx))

	assert.ErrorContains(t, errOf(queue.At(ctx, 0)), "overwritten")
	entries, failure := table.All(ctx)
	assert.Empty(t, maps.Collect(entries))
	assert.ErrorContains(t, failure(), "overwritten")
	require.NoError(t, errors.Join(table.Destroy(ctx), queue.Destroy(ctx), g.Free(ctx, block)))
}

// Rank 0 hands work out, so the others never get a LostError.
func TestALaterFailureIsToldFromALeaver(t *testing.T) {
	groups := groupHere(t, 5, pgas.Config{})
	lossOf := func(g *pgas.Group, r pgas.Rank) [2]pgas.Rank {
		var lost *pgas.LostError
		require.ErrorAs(t, errOf(g.Malloc(t.Context(), 1, r)), &lost)
		return [2]pgas.Rank{lost.Rank, lost.Missing}
	}
	require.NoError(t, groups[1].Close())
	assert.Equal(t, [2]pgas.Rank{1, 1}, lossOf(groups[0], 1))
	assert.Equal(t, [2]pgas.Rank{1, 1}, lossOf(groups[3], 1))
	require.NoError(t, errors.Join(groups[2].Close(), groups[3].Close()))
	assert.Equal(t, [2]pgas.Rank{2, 2}, lossOf(groups[0], 2))
	assert.Equal(t, [2]pgas.Rank{1, 3}, lossOf(groups[0], 3))
	require.NoError(t, groups[0].Close())
	assert.Equal(t, [2]pgas.Rank{1, 0}, lossOf(groups[4], 0))
}

func TestAFalseReportEvictsNobody(t *testing.T) {
	groups := groupHere(t, 3, pgas.Config{})
	for _, g := range groups {
		assert.NoError(t, g.Accuse((g.Rank()+1)%3))
	}
	onAll(groups, func(g *pgas.Group) { assert.NoError(t, g.Barrier(t.Context())) })
}

func TestABrokenConnectionLosesNoRank(t *testing.T) {
	groups := groupHere(t, 2, pgas.Config{Connection: testnet.Config(rdmanet.TCP)})
	word := pgas.WordAt[uint64](groups[1], groups[1].Starter(0))
	var (
		cutting tasks.Group
		enough  atomic.Bool
	)
	cutting.Go(func() {
		for ; !enough.Load(); time.Sleep(20 * time.Millisecond) {
			groups[0].Cut()
		}
	})
	var added, failed uint64
	for failed < 5 {
		if err := word.Add(1, pgas.None).Wait(t.Context()); err == nil {
			added++
		} else if failed++; !assert.ErrorIs(t, err, pgas.ErrUnreachable) {
			break
		}
	}
	enough.Store(true)
	cutting.Wait()
	onAll(groups, func(g *pgas.Group) { assert.NoError(t, g.Barrier(t.Context())) })
	assert.LessOrEqual(t, must(word.Load(pgas.None).Old(t.Context()))-added, failed, "none was made twice")
}

func TestDestroyFreesWhatALostRankWasAdding(t *testing.T) {
	groups, ctx := groupHere(t, 3, pgas.Config{}), t.Context()
	free := groups[2].Stats().HeapFree
	list := must(pgas.NewList[[]byte](ctx, groups[0], 0))
	must(pgas.OpenList[[]byte](ctx, groups[1], list.ID())).BeginInsert(payload(1, 1000), 2)
	require.NoError(t, groups[1].Close())
	names(t, 1, groups[0].Barrier(ctx))
	assert.Less(t, groups[2].Stats().HeapFree, free)
	require.NoError(t, list.Destroy(ctx))
	assert.Equal(t, free, groups[2].Stats().HeapFree)
}
