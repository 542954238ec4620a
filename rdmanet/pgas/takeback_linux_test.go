package pgas_test

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/pgas"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

var takeBacks = flag.Int("takebacks", 12, "how many runs TestTakingBack makes on each transport")

func init() { roles["accessor"], roles["putter"] = accessorRole, putterRole }

// The region has a counter for each rank, all in one page, and then a cell for each.
// Rank 0 owns it, rank 1 stays healthy, and the others are stopped or killed.
const (
	takeBackRanks = 5
	cellSize      = 24 << 10
	cellsAt       = 8 * takeBackRanks
)

// stamped returns what a rank puts in its cell in a round.
func stamped(round uint64) []byte {
	b := make([]byte, 0, cellSize)
	for i := range uint64(cellSize / 8) {
		b = binary.LittleEndian.AppendUint64(b, round*(i*0x9e3779b97f4a7c15|1))
	}
	return b
}

// tally is what an accessor has seen succeed, and the error that ended it.
type tally struct {
	Adds, Uncertain, Puts uint64
	BadAddress            bool
	Lost                  []pgas.Rank
	Read                  []byte // what its last Get has left in the buffer
}

// accessorRole joins the group of each line, and uses the region until that fails.
func accessorRole([]string) error {
	for lines := bufio.NewScanner(os.Stdin); lines.Scan(); {
		j := jobOf(lines.Text())
		m := member{Group: j.join(), ctx: context.Background()}
		assert.Equal(m, j.Transport, must(m.Inspect(m.ctx, 0)).Transport)
		m.barrier()
		region := must(pgas.WordAt[pgas.Addr](m.Group, m.Starter(0)).Load(pgas.None).Old(m.ctx))
		assert.Equal(m, j.Transport != rdmanet.TCP, m.Direct(region))
		counter, cell := pgas.WordAt[uint64](m.Group, region.Add(8*int(j.Rank))), region.Add(cellsAt+cellSize*int(j.Rank))
		seen, data := tally{Read: make([]byte, cellSize)}, [3][]byte{stamped(0), stamped(1), stamped(2)}
		round := func() error {
			for err := pgas.ErrUncertain; err != nil; {
				if !errors.Is(err, pgas.ErrUncertain) {
					return err
				}
				err = m.Put(cell, data[(seen.Puts+1)%3], pgas.None).Wait(m.ctx)
			}
			seen.Puts++
			switch err := counter.Add(1, pgas.None).Wait(m.ctx); {
			case errors.Is(err, pgas.ErrUncertain):
				seen.Uncertain++
			case err != nil:
				return err
			default:
				seen.Adds++
			}
			err := m.Get(seen.Read, cell, pgas.None).Wait(m.ctx)
			assert.True(m, err != nil || bytes.Equal(seen.Read, data[seen.Puts%3]), "a Get has not read the Put before it")
			return err
		}
		err := round()
		for fmt.Println("running"); err == nil; {
			if err = round(); j.Rank == 1 && seen.Puts%64 == 0 {
				time.Sleep(time.Millisecond) // it runs for long
			}
		}
		var lost *pgas.LostError
		if seen.BadAddress = errors.Is(err, pgas.ErrBadAddress); errors.As(err, &lost) {
			seen.Lost = append(seen.Lost, lost.Rank)
		}
		assert.True(m, lost != nil || seen.BadAddress, "%v", err)
		fmt.Printf("%s\n", must(json.Marshal(seen)))
		lines.Scan()
		check(m.Close())
	}
	return nil
}

type wayBack int

const (
	byUnregister wayBack = iota
	byClose
	byLoss
)

// takeBack makes one run. It starts the accessors that are nil, and sets those that it kills to nil.
func takeBack(t *testing.T, seed uint64, j job, here, there lab.Host, accessors *[takeBackRanks]*lab.Process) (took time.Duration) {
	random, way := rand.New(rand.NewPCG(seed, 3)), wayBack(seed%3)
	if j.Size, j.Root = takeBackRanks, freeAddress(t, here.Addr()); way != byLoss {
		j.Timeout = testnet.Patience
	}
	for j.Rank = 1; j.Rank < takeBackRanks; j.Rank++ {
		if accessors[j.Rank] == nil {
			accessors[j.Rank] = there.Start(t, "accessor", lab.Options{})
		}
		accessors[j.Rank].Send(t, j.String())
	}
	j.Rank = 0
	g, region := j.join(), must(rma.Allocate(cellsAt+takeBackRanks*cellSize))
	defer region.Close()
	defer g.Close()
	at, counters := must(g.Register(region)), must(rma.View[atomic.Uint64](region, 0, takeBackRanks))
	cell := func(r int) []byte { return region.Bytes()[cellsAt+r*cellSize:][:cellSize] }
	pgas.WordAt[pgas.Addr](g, g.Starter(0)).Swap(at, pgas.None)
	require.NoError(t, g.Barrier(t.Context()), "seed %d", seed)
	for _, p := range accessors[1:] {
		require.Equal(t, "running", p.Line(t), "seed %d", seed)
	}

	var (
		writing tasks.Group
		enough  atomic.Bool
		written uint64
	)
	defer writing.Wait()
	defer enough.Store(true)
	writing.Go(func() {
		for ; !enough.Load(); written++ {
			if counters[0].Add(1); written%256 == 0 {
				time.Sleep(50 * time.Microsecond)
			}
		}
	})
	for r := 2; r < takeBackRanks; r++ {
		time.Sleep(time.Duration(random.Int64N(int64(3 * time.Millisecond))))
		if random.IntN(4) == 0 {
			accessors[r].Kill()
			accessors[r] = nil
		} else {
			accessors[r].Signal(syscall.SIGSTOP)
		}
	}
	start := time.Now()
	switch way {
	case byUnregister:
		require.NoError(t, g.Unregister(at))
		took = time.Since(start)
	case byClose:
		require.NoError(t, g.Close())
		took = time.Since(start)
	case byLoss:
		for r := pgas.Rank(2); r < takeBackRanks; r++ {
			var err error
			for err == nil { // the signal may still be on its way
				err = errOf(g.Malloc(t.Context(), 0, r))
			}
			names(t, r, err)
		}
	}
	secret := payload(int(seed), cellSize)
	for r := 2; r < takeBackRanks; r++ {
		copy(cell(r), secret)
		counters[r].Store(0)
	}

	report := func(r int) (seen tally) {
		require.NoError(t, json.Unmarshal([]byte(accessors[r].Line(t)), &seen), "seed %d", seed)
		return seen
	}
	for _, p := range accessors[2:] {
		if p != nil {
			p.Signal(syscall.SIGCONT)
		}
	}
	for r := 2; r < takeBackRanks; r++ {
		if accessors[r] != nil {
			seen := report(r)
			for i := 0; i < cellSize; i += 8 {
				require.NotEqual(t, [8]byte(secret[i:]), [8]byte(seen.Read[i:]), "seed %d: rank %d has read what the owner wrote afterwards", seed, r)
			}
			assert.Equal(t, way == byUnregister, seen.BadAddress, "seed %d", seed)
			if way == byLoss {
				assert.Equal(t, []pgas.Rank{pgas.Rank(r)}, seen.Lost, "seed %d", seed)
			}
		}
	}
	if way == byLoss {
		before := counters[1].Load()
		require.Eventually(t, func() bool { return counters[1].Load() > before+1 }, testnet.Patience, time.Millisecond, "seed %d: the healthy rank goes on", seed)
		require.NoError(t, g.Unregister(at))
	}
	healthy := report(1)
	enough.Store(true)
	writing.Wait()

	for r := 2; r < takeBackRanks; r++ {
		require.True(t, bytes.Equal(secret, cell(r)) && counters[r].Load() == 0, "seed %d: rank %d has written afterwards", seed, r)
	}
	assert.Equal(t, written, counters[0].Load(), "seed %d: the owner's writes", seed)
	assert.Equal(t, way != byClose, healthy.BadAddress, "seed %d", seed)
	// The operation that failed may have taken effect, or a part of it.
	assert.LessOrEqual(t, counters[1].Load()-healthy.Adds, 1+healthy.Uncertain, "seed %d: the healthy rank's atomics", seed)
	last, next := stamped(healthy.Puts%3), stamped((healthy.Puts+1)%3)
	for i, b := range cell(1) {
		if b != last[i] && b != next[i] {
			require.Failf(t, "a put of the healthy rank is lost", "seed %d, byte %d", seed, i)
		}
	}
	for _, p := range accessors[1:] {
		if p != nil {
			p.Send(t, "leave")
		}
	}
	return took
}

// takeBackOften makes the runs in several lanes, since most of a run is waiting.
func takeBackOften(t *testing.T, runs, lanes int, j job, here, there lab.Host) {
	const batch = 30 // of runs that share processes
	leak.Check(t)
	var (
		running tasks.Group
		mu      sync.Mutex
		times   []time.Duration
	)
	size, turns := min(batch, (runs+lanes-1)/lanes), make(chan struct{}, lanes)
	for first := 0; first < runs && !t.Failed(); first += size {
		turns <- struct{}{}
		running.Go(func() {
			defer func() { <-turns }()
			t.Run(fmt.Sprint("from seed ", *firstSeed+uint64(first)), func(t *testing.T) {
				var accessors [takeBackRanks]*lab.Process
				for run := first; run < min(first+size, runs); run++ {
					took := takeBack(t, *firstSeed+uint64(run), j, here, there, &accessors)
					mu.Lock()
					times = append(times, took)
					mu.Unlock()
				}
			})
		})
	}
	running.Wait()
	require.Len(t, times, runs)
	t.Logf("%d runs; the longest Unregister or Close took %v", runs, slices.Max(times))
	assert.Less(t, slices.Max(times), (takeBackRanks-2)*time.Second, "a second for each stopped rank")
}

func TestTakingBack(t *testing.T) {
	for _, transport := range []rdmanet.Transport{rdmanet.SharedMemory, rdmanet.TCP} {
		t.Run(transport.String(), func(t *testing.T) {
			takeBackOften(t, *takeBacks, 4, job{Transport: transport, Timeout: 1500 * time.Millisecond}, lab.Loopback(), lab.Loopback())
		})
	}
}

func TestRDMATakingBack(t *testing.T) {
	here, there := lab.RDMAHosts(t)
	takeBackOften(t, 3, 1, job{Transport: rdmanet.RDMA, Timeout: 8 * time.Second}, here, there)
}

// putterRole joins, and puts to the address that its input names until that fails.
func putterRole(args []string) error {
	g := jobOf(args[0]).join()
	var at pgas.Addr
	if _, err := fmt.Scan(&at); err != nil {
		return err
	}
	data := payload(1, 64<<10)
	err := g.Put(at, data, pgas.None).Wait(context.Background())
	for fmt.Println("running"); err == nil; {
		err = g.Put(at, data, pgas.None).Wait(context.Background())
	}
	return g.Close()
}

// startPutters makes this process rank 0 of a group whose other ranks are putters.
func startPutters(t *testing.T, j job) (g *pgas.Group, putters []*lab.Process) {
	j.Root, putters = freeAddress(t, lab.Loopback().Addr()), make([]*lab.Process, j.Size)
	for j.Rank = 1; int(j.Rank) < j.Size; j.Rank++ {
		putters[j.Rank] = lab.Loopback().Start(t, "putter", lab.Options{Args: []string{j.String()}})
	}
	j.Rank = 0
	g = j.join()
	t.Cleanup(func() { _ = g.Close() })
	return g, putters
}

// stop returns once every thread of the process stands still.
func stop(t *testing.T, p *lab.Process) {
	p.Signal(syscall.SIGSTOP)
	require.Eventually(t, func() bool {
		tasks := fmt.Sprintf("/proc/%d/task/", p.Pid())
		return !slices.ContainsFunc(must(os.ReadDir(tasks)), func(task os.DirEntry) bool {
			stat, _ := os.ReadFile(tasks + task.Name() + "/stat")
			return !bytes.Contains(stat, []byte(") T "))
		})
	}, testnet.Patience, time.Millisecond)
}

// Rank 2 is lost in the middle of a put to the heap of rank 1, which then serves
// rank 0 through its agent.
func TestCallsAfterTheOwnerHasEndedItsMapping(t *testing.T) {
	const owner, putter = 1, 2
	for attempt, caught := 0, false; !caught; attempt++ {
		require.Less(t, attempt, 20, "the putter was never stopped in the middle of a put")
		require.True(t, t.Run(fmt.Sprint(attempt), func(t *testing.T) {
			g, putters := startPutters(t, job{Size: 3, Transport: rdmanet.SharedMemory, Timeout: 2 * time.Second})
			ctx := t.Context()
			block, table := must(g.Malloc(ctx, 65<<10, owner)), must(pgas.NewMap[int, int](ctx, g, owner))
			word := pgas.WordAt[uint64](g, block.Add(64<<10))
			for key := range 3 {
				require.NoError(t, table.Store(ctx, key, -key))
				require.Equal(t, maybe[int]{-key, true}, got(table.Load(ctx, key)))
			}
			require.NoError(t, word.Swap(7, pgas.None).Wait(ctx))
			require.True(t, g.Direct(block))
			putters[putter].Send(t, fmt.Sprint(uint64(block)))
			require.Equal(t, "running", putters[putter].Line(t))
			time.Sleep(10 * time.Millisecond)
			stop(t, putters[putter])
			names(t, putter, errOf(g.Malloc(ctx, 1, putter)))
			if caught = !g.Direct(block); !caught {
				return
			}
			makeStale := g.KeepWindows(owner)

			stop(t, putters[owner])
			added := word.Add(1, pgas.None)
			assert.False(t, added.Done())
			putters[owner].Signal(syscall.SIGCONT)
			assert.EqualValues(t, 7, must(added.Old(ctx)))
			assert.EqualValues(t, 8, must(word.Load(pgas.None).Old(ctx)))
			for key := range 3 {
				makeStale()
				require.NoError(t, table.Store(ctx, key, key+10))
				assert.Equal(t, maybe[int]{key + 10, true}, got(table.Load(ctx, key)))
			}

			// A copy from a registered region must not lend it to the owner's agent.
			region := must(rma.Allocate(8))
			defer region.Close()
			at := must(g.Register(region))
			makeStale()
			stop(t, putters[owner])
			copied := g.Copy(block, at, 8, pgas.None)
			require.NoError(t, g.Unregister(at))
			putters[owner].Signal(syscall.SIGCONT)
			if err := copied.Wait(ctx); err != nil {
				assert.ErrorIs(t, err, pgas.ErrBadAddress, "Unregister has waited until the owner was lost")
			}
		}))
	}
}

// The owner is copying the region to ranks that are stopped, and from them.
func TestUnregisterWaitsForNoStoppedRank(t *testing.T) {
	const size = 5 << 20
	g, putters := startPutters(t, job{Size: 3, Transport: rdmanet.TCP, Timeout: time.Hour})
	region := must(rma.Allocate(size))
	defer region.Close()
	at, data := must(g.Register(region)), payload(2, 64<<10)
	copy(region.Bytes(), data)
	for r := range pgas.Rank(2) {
		require.NoError(t, g.Copy(g.Starter(r+1), at, 8, pgas.None).Wait(t.Context()))
		stop(t, putters[r+1])
	}
	to, from := g.Copy(g.Starter(1), at, len(data), pgas.None), g.Copy(at.Add(len(data)), g.Starter(2), 8, pgas.None)
	time.Sleep(100 * time.Millisecond) // in which they are sent

	done := make(chan error)
	go func() { done <- g.Unregister(at) }()
	select {
	case err := <-done:
		require.NoError(t, err)
	case <-time.After(testnet.Patience / 3):
		assert.Fail(t, "Unregister waits")
		defer func() { <-done }()
	}
	clear(region.Bytes())
	for _, p := range putters[1:] {
		p.Signal(syscall.SIGCONT)
	}
	assert.ErrorIs(t, from.Wait(t.Context()), pgas.ErrBadAddress)
	assert.True(t, bytes.Equal(make([]byte, size), region.Bytes()))
	if err := to.Wait(t.Context()); err != nil {
		assert.ErrorIs(t, err, pgas.ErrBadAddress)
	} else {
		assert.True(t, bytes.Equal(data, member{Group: g, ctx: t.Context()}.get(g.Starter(1), len(data))))
	}
}
