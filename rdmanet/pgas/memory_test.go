package pgas_test

import (
	"encoding/binary"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"runtime"
	"slices"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/stretchr/testify/assert"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/rdmanet/pgas"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

func testBarrierHoldsAllBack(m member) {
	blocks, free := m.blocks(8)
	defer free()
	for round := range uint64(scaled(80)) {
		counter := pgas.WordAt[uint64](m.Group, blocks[round%ranks])
		counter.Add(1, pgas.None)
		m.barrier()
		assert.Equal(m, (round/ranks+1)*ranks, must(counter.Load(pgas.None).Old(m.ctx)))
	}
}

// Each rank copies within a part of its own of every rank's block, in one chain.
func testCopiesMatchAModel(m member) {
	const part = 400 << 10
	blocks, free := m.blocks(ranks * part)
	defer free()
	random := rand.New(rand.NewPCG(uint64(m.Rank()), 0))
	var model [ranks][]byte
	for r := range model {
		blocks[r], model[r] = blocks[r].Add(int(m.Rank())*part), payload(int(m.Rank())*ranks+r, part)
		m.Put(blocks[r], slices.Clone(model[r]), pgas.None)
	}
	last := pgas.All
	for range scaled(300) {
		to, from, n := random.IntN(ranks), random.IntN(ranks), random.IntN(1+part>>random.IntN(18))
		toAt, fromAt := random.IntN(part-n+1), random.IntN(part-n+1)
		last = m.Copy(blocks[to].Add(toAt), blocks[from].Add(fromAt), n, last)
		copy(model[to][toAt:], model[from][fromAt:][:n])
	}
	m.wait(last)
	assert.True(m, last.Done())
	for r := range model {
		assert.True(m, slices.Equal(model[r], m.get(blocks[r], part)), "the block of rank %d", r)
	}
	assert.True(m, slices.Equal(model[m.Rank()], must(m.Local(blocks[m.Rank()], part))))
}

// kernelBytes is how many the process has read and written with system calls.
func kernelBytes() (read, written uint64) {
	text, _ := os.ReadFile("/proc/self/io")
	_, _ = fmt.Sscanf(string(text), "rchar: %d\nwchar: %d", &read, &written)
	return read, written
}

func testCopyBypassesCaller(m member) {
	const size, caller, source, target = 1 << 20, 0, 1, 2
	blocks, free := m.blocks(size)
	defer free()
	copy(must(m.Local(blocks[m.Rank()], size)), payload(int(m.Rank()), size))
	before := m.Stats()
	readBefore, writtenBefore := kernelBytes()
	if m.barrier(); m.Rank() == caller {
		m.wait(m.Copy(blocks[target], blocks[source], size, pgas.None))
	}
	m.barrier()
	after := m.Stats()
	read, written := kernelBytes()
	assert.Equal(m, before.BytesGot, after.BytesGot)
	assert.Equal(m, map[pgas.Rank]uint64{source: size}[m.Rank()], after.BytesPut-before.BytesPut)
	if m.transports[0] == "tcp" && runtime.GOOS == "linux" {
		assert.Equal(m, m.Rank() == target, read-readBefore >= size/2)
		assert.Equal(m, m.Rank() == source, written-writtenBefore >= size/2)
	}
	if m.Rank() == target {
		assert.True(m, slices.Equal(payload(source, size), must(m.Local(blocks[target], size))))
	}
}

// The flag is short and goes directly. The data is long and takes a detour.
func testOrderedBehindAll(m member) {
	const size = 256 << 10
	blocks, free := m.blocks(8 + 2*size)
	defer free()
	mine := must(m.Local(blocks[m.Rank()], 8+2*size))
	for round := 1; round <= scaled(16); round++ {
		staged := m.Put(blocks[m.next(2)].Add(8+size), payload(round, size), pgas.None)
		for at := 8; at < 8+size; at += size / 4 {
			m.Copy(blocks[m.next(1)].Add(at), blocks[m.next(2)].Add(at+size), size/4, staged)
		}
		pgas.WordAt[uint32](m.Group, blocks[m.next(1)]).Add(1, pgas.All)
		for atomic.LoadUint32((*uint32)(unsafe.Pointer(&mine[0]))) != uint32(round) {
			time.Sleep(50 * time.Microsecond)
		}
		assert.True(m, slices.Equal(payload(round, size), mine[8:][:size]))
		m.barrier()
	}
}

func testFailureStopsTheChain(m member) {
	blocks, free := m.blocks(8)
	defer free()
	flag := pgas.WordAt[int64](m.Group, blocks[m.next(1)])
	bad := func() pgas.Handle { return m.Copy(blocks[m.next(1)].Add(heapSize), blocks[m.next(2)], 8, pgas.None) }

	assert.ErrorIs(m, flag.Add(1, flag.Add(1, bad()).Handle).Wait(m.ctx), pgas.ErrBadAddress)
	check(m.Flush(m.ctx))
	bad()
	assert.ErrorIs(m, flag.Add(1, pgas.All).Wait(m.ctx), pgas.ErrBadAddress)
	for range 100 {
		m.Put(0, []byte{1}, pgas.None)
	}
	flag.Add(1, pgas.All)
	assert.ErrorIs(m, m.Flush(m.ctx), pgas.ErrBadAddress)

	// Learning of a failure is not learning of what was skipped because of it.
	first := bad()
	assert.Error(m, first.Wait(m.ctx))
	for skipped := flag.Add(1, first); !skipped.Done(); {
		runtime.Gosched()
	}
	flag.Add(1, pgas.All)
	assert.ErrorIs(m, m.Flush(m.ctx), pgas.ErrBadAddress)
	bad()
	assert.ErrorIs(m, m.Barrier(m.ctx), pgas.ErrBadAddress)
	assert.Zero(m, must(flag.Load(pgas.All).Old(m.ctx)))
}

func wordMatchesAModel[T rma.Word](m member, at, log pgas.Addr) {
	word, random := pgas.WordAt[T](m.Group, at), rand.New(rand.NewPCG(uint64(at), 0))
	var (
		model   T
		want    []T
		results []pgas.Result[T]
	)
	last := pgas.None
	for i := range scaled(140) {
		v, old := T(random.Uint64()), model
		var r pgas.Result[T]
		switch i % 7 {
		case 0:
			r, model = word.Add(v, last), model+v
		case 1:
			r, model = word.And(v, last), model&v
		case 2:
			r, model = word.Or(v, last), model|v
		case 3:
			r, model = word.Xor(v, last), model^v
		case 4:
			r = word.CompareAndSwap(model+1, v, last)
		case 5:
			r, model = word.CompareAndSwap(model, v, last), v
		default:
			r, model = word.Swap(v, last), v
		}
		last, want, results = r.Handle, append(want, old), append(results, r)
	}
	for i, r := range results {
		assert.Equal(m, want[i], must(r.Old(m.ctx)))
	}
	assert.ErrorIs(m, word.Into(0).Add(1, pgas.None).Wait(m.ctx), pgas.ErrBadAddress)
	logged := word.Into(log).Swap(0, pgas.None)
	assert.Equal(m, model, must(pgas.WordAt[T](m.Group, log).Load(logged.Handle).Old(m.ctx)))
}

func testAtomics(m member) {
	blocks, free := m.blocks(1 << 10)
	defer free()
	for n := range ranks {
		own := 64 + 32*int(m.Rank())
		wordMatchesAModel[int32](m, blocks[m.next(n)].Add(own+4), blocks[m.next(n+1)].Add(own+16))
		wordMatchesAModel[pgas.Addr](m, blocks[m.next(n)].Add(own+8), blocks[m.next(n+1)].Add(own+24))
	}
	each := scaled(2000)
	for range each {
		pgas.WordAt[uint64](m.Group, blocks[0]).Add(1, pgas.None)
		pgas.WordAt[uint32](m.Group, blocks[0].Add(12)).Add(1, pgas.None)
	}
	m.barrier()
	sums := m.get(blocks[0], 16)
	assert.EqualValues(m, ranks*each, binary.NativeEndian.Uint64(sums))
	assert.EqualValues(m, ranks*each, binary.NativeEndian.Uint32(sums[12:]))
}

func testBadAddresses(m member) {
	const starterSize = 64 << 10
	mine := must(m.Local(m.Starter(m.Rank()), starterSize))
	copy(mine, payload(1, starterSize))
	m.barrier()
	fails := func(want error, h pgas.Handle) { assert.ErrorIs(m, h.Wait(m.ctx), want) }
	buf := make([]byte, 16)
	for n := range ranks {
		good := m.Starter(m.next(n))
		for _, bad := range []pgas.Addr{good.Add(-1), good.Add(starterSize - 15), good.Add(1 << 30), good.Add(math.MinInt), 0} {
			fails(pgas.ErrBadAddress, m.Put(bad, buf, pgas.None))
			fails(pgas.ErrBadAddress, m.Get(buf, bad, pgas.None))
			fails(pgas.ErrBadAddress, m.Copy(bad, m.Starter(m.next(1)), 16, pgas.None))
			fails(pgas.ErrBadAddress, m.Copy(m.Starter(m.next(1)), bad, 16, pgas.None))
		}
		fails(pgas.ErrBadAddress, m.Copy(good, good, -1, pgas.None))
		fails(pgas.ErrBadAddress, m.Copy(good, good, math.MaxInt, pgas.None))
		fails(pgas.ErrBadAddress, pgas.WordAt[int32](m.Group, good.Add(starterSize)).Add(1, pgas.None).Handle)
		fails(pgas.ErrMisaligned, pgas.WordAt[int64](m.Group, good.Add(4)).Add(1, pgas.None).Handle)
		for _, unknown := range []pgas.Rank{ranks, -1, math.MaxInt32} {
			fails(pgas.ErrUnknownRank, m.Copy(m.Starter(unknown), good, 1, pgas.None))
			fails(pgas.ErrUnknownRank, m.Copy(good, m.Starter(unknown), 1, pgas.None))
			assert.ErrorIs(m, errOf(m.Malloc(m.ctx, 1, unknown)), pgas.ErrUnknownRank)
		}
	}
	assert.ErrorIs(m, errOf(m.Local(m.Starter(m.next(1)), 1)), pgas.ErrBadAddress)
	m.barrier()
	assert.Equal(m, make([]byte, 16), buf)
	assert.True(m, slices.Equal(payload(1, starterSize), mine))
}

func testRegisteredMemory(m member) {
	for round := range 3 {
		size := 1000 << (4 * round)
		region := must(rma.Allocate(size))
		at := must(m.Register(region))
		all := gather(m, at)
		assert.Equal(m, m.next(1), all[m.next(1)].Rank())
		m.Put(all[m.next(1)], payload(round, size), pgas.None)
		m.barrier()
		assert.True(m, slices.Equal(payload(round, size), region.Bytes()))

		// Reads go on while the owner unregisters and frees it.
		var reading tasks.Group
		reading.Go(func() {
			var err error
			for b := make([]byte, 1000); err == nil; {
				if err = m.Get(b, all[m.next(1)], pgas.None).Wait(m.ctx); err == nil {
					assert.True(m, slices.Equal(payload(round, 1000), b))
				}
			}
			assert.ErrorIs(m, err, pgas.ErrBadAddress)
		})
		assert.ErrorIs(m, m.Unregister(all[m.next(1)]), pgas.ErrBadAddress)
		check(m.Unregister(at))
		assert.ErrorIs(m, m.Unregister(at), pgas.ErrBadAddress)
		check(region.Close())
		assert.ErrorIs(m, errOf(m.Register(region)), pgas.ErrBadAddress)
		reading.Wait()
	}
	testLongCopiesOfRegisteredMemory(m)
	early := must(rma.Allocate(8))
	all := gather(m, must(m.Register(early)))
	m.get(all[m.next(1)], 8)
	m.barrier()
	check(early.Close())
	m.barrier()
	assert.ErrorIs(m, m.Put(all[m.next(1)], []byte{1}, pgas.None).Wait(m.ctx), pgas.ErrBadAddress)
	assert.ErrorIs(m, m.Copy(m.Starter(m.next(2)), all[m.next(1)], 1, pgas.None).Wait(m.ctx), pgas.ErrBadAddress)
	check(m.Unregister(all[m.Rank()]))
	assert.ErrorIs(m, m.Unregister(m.Starter(m.Rank())), pgas.ErrBadAddress)
}

// Where the other rank's processor takes part, these go through a buffer in pieces.
func testLongCopiesOfRegisteredMemory(m member) {
	if lab.Emulated() {
		return
	}
	const size = 4<<20 + 12345
	region := must(rma.Allocate(2 * size))
	at, block := must(m.Register(region)), must(m.Malloc(m.ctx, size, m.next(1)))
	copy(region.Bytes(), payload(int(m.Rank()), size))
	m.wait(m.Copy(at.Add(size), block, size, m.Copy(block, at, size, pgas.None)))
	assert.True(m, slices.Equal(payload(int(m.Rank()), size), region.Bytes()[size:]))
	check(errors.Join(m.Unregister(at), region.Close(), m.Free(m.ctx, block)))
}

func testMallocAnywhere(m member) {
	random, sizes := rand.New(rand.NewPCG(uint64(m.Rank()), 1)), map[pgas.Addr]int{}
	var live []pgas.Addr
	release := func(i int) {
		at := live[i]
		assert.True(m, slices.Equal(payload(int(uint16(at))+int(m.Rank()), sizes[at]), m.get(at, sizes[at])))
		assert.ErrorIs(m, m.Free(m.ctx, at.Add(1)), pgas.ErrNotAllocated)
		check(m.Free(m.ctx, at))
		live = slices.Delete(live, i, i+1)
	}
	for range scaled(200) {
		rank, size := pgas.Rank(random.IntN(ranks)), random.IntN(1<<random.IntN(15))
		at := must(m.Malloc(m.ctx, size, rank))
		assert.Equal(m, rank, at.Rank())
		assert.True(m, slices.Equal(make([]byte, size), m.get(at, size)))
		m.wait(m.Put(at, payload(int(uint16(at))+int(m.Rank()), size), pgas.None))
		if live, sizes[at] = append(live, at), size; random.IntN(3) == 0 {
			release(random.IntN(len(live)))
		}
	}
	for len(live) > 0 {
		release(0)
	}
	m.barrier()
	whole := must(m.Malloc(m.ctx, heapSize, m.next(1)))
	check(m.Free(m.ctx, whole))
	for _, at := range []pgas.Addr{whole, m.Starter(m.next(1)), 0} {
		assert.ErrorIs(m, m.Free(m.ctx, at), pgas.ErrNotAllocated)
	}
}

func testFullHeap(m member) {
	owner := m.next(1)
	for _, size := range []int{heapSize + 1, math.MaxInt} {
		assert.ErrorIs(m, errOf(m.Malloc(m.ctx, size, owner)), pgas.ErrNoMemory)
	}
	ballast := must(m.Malloc(m.ctx, heapSize-4<<10, owner))
	table := must(pgas.NewMap[int32, []byte](m.ctx, m.Group, owner))
	queue := must(pgas.NewDeque[[]byte](m.ctx, m.Group, owner))
	list := must(pgas.NewList[[]byte](m.ctx, m.Group, owner))
	var (
		errs          [3]error
		stored, added []int
	)
	for i := 0; errs[0] == nil || errs[1] == nil || errs[2] == nil; i++ {
		if errs[0] = table.Store(m.ctx, int32(i), payload(i, 99)); errs[0] == nil {
			stored = append(stored, i)
		}
		if errs[1] = queue.PushFront(m.ctx, payload(i, 99)); errs[1] == nil {
			added = append(added, i)
		}
		_, errs[2] = list.PushBack(m.ctx, payload(i, 99), owner)
	}
	for _, err := range append(errs[:], table.Store(m.ctx, 0, payload(0, 999)), queue.Set(m.ctx, 0, payload(0, 999))) {
		assert.ErrorIs(m, err, pgas.ErrNoMemory)
	}
	assert.Equal(m, len(stored), must(table.Len(m.ctx)))
	for _, i := range stored {
		assert.Equal(m, maybe[[]byte]{payload(i, 99), true}, got(table.Load(m.ctx, int32(i))))
	}
	for _, i := range added {
		assert.Equal(m, maybe[[]byte]{payload(i, 99), true}, got(queue.PopBack(m.ctx)))
	}
	assert.ErrorIs(m, m.Free(m.ctx, ballast.Add(heapSize-4<<10)), pgas.ErrNotAllocated, "the map's own block")
	check(errors.Join(table.Destroy(m.ctx), queue.Destroy(m.ctx), list.Destroy(m.ctx), m.Free(m.ctx, ballast)))
}
