package verbs_test

import (
	"encoding/binary"
	"math/rand/v2"
	"runtime"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/verbs"
)

func TestRDMAEveryOperation(t *testing.T) {
	eachWait(t, func(b *bench, config verbs.GroupConfig) {
		t := b.t
		config.Capacity.Inline = 32
		client, server := b.link(b.group(config))
		client.tell(server, 1)
		server.tell(client, 2)

		copy(client.mem, seeded(3, 2*half))
		client.post(client.aim(verbs.OpWrite, client.mem[:half], server.region, half))
		client.expect(verbs.CompletedWrite)
		assert.Equal(t, client.mem[:half], server.mem[half:])

		server.receive(7, nil)
		r := client.aim(verbs.OpWriteImmediate, client.mem[half:half+32], server.region, 5)
		r.Immediate, r.Flags = 0x01020304, r.Flags|verbs.SendInline|verbs.SendFence
		client.post(r)
		client.expect(verbs.CompletedWrite)
		immediate, ok := server.expect(verbs.CompletedRemoteWrite).Immediate()
		assert.True(t, ok)
		assert.Equal(t, r.Immediate, immediate)
		assert.Equal(t, r.Data, server.mem[5:37])

		copy(server.mem, seeded(4, 2*half))
		client.post(client.aim(verbs.OpRead, client.mem, server.region, 0))
		client.expect(verbs.CompletedRead)
		assert.Equal(t, seeded(4, 2*half), client.mem)

		word := func() uint64 { return binary.NativeEndian.Uint64(server.mem[64:]) }
		atomically := func(op verbs.Op, kind verbs.CompletionKind, compare, operand uint64) uint64 {
			r := client.aim(op, client.mem[:8], server.region, 64)
			r.Compare, r.Operand = compare, operand
			client.post(r)
			client.expect(kind)
			return binary.NativeEndian.Uint64(client.mem)
		}
		const addend, swapped uint64 = 0x0102030405060708, 0x1112131415161718
		start := word()
		assert.Equal(t, start, atomically(verbs.OpFetchAdd, verbs.CompletedFetchAdd, 0, addend))
		assert.Equal(t, start+addend, atomically(verbs.OpCompareSwap, verbs.CompletedCompareSwap, start, swapped))
		assert.Equal(t, start+addend, word(), "a stale comparison stores nothing")
		assert.Equal(t, start+addend, atomically(verbs.OpCompareSwap, verbs.CompletedCompareSwap, start+addend, swapped))
		assert.Equal(t, swapped, word())
	})
}

func TestRDMAPreparedListIsChangedInPlace(t *testing.T) {
	b := newBench(t)
	client, server := b.link(b.group(verbs.GroupConfig{}))
	targets := []*verbs.MemoryRegion{server.region, keep(server.Allocate(2*half, allAccess))(b)}
	want := [][]byte{make([]byte, 2*half), make([]byte, 2*half)}
	counters := keep(server.Allocate(16, allAccess))(b)
	copy(client.mem[:half], seeded(5, half))

	const writes, rounds = 3, 20
	list := keep(verbs.NewSendList(writes + 1))(b)
	for i := range writes {
		list.Set(i, verbs.SendRequest{Op: verbs.OpWrite})
	}
	list.Set(writes, verbs.SendRequest{
		Op: verbs.OpFetchAdd, Flags: verbs.SendSignaled, Data: client.mem[half : half+8], Key: client.region.LocalKey(), Operand: 3,
	})
	random := rand.New(rand.NewPCG(5, 0))
	for round := range rounds {
		for i := range writes {
			data, target, offset := client.mem[random.IntN(half/2):][:random.IntN(half/2)], random.IntN(2), random.IntN(half)
			list.SetData(i, data, client.region.LocalKey())
			list.SetRemote(i, targets[target].RemoteAddr()+verbs.RemoteAddr(offset), targets[target].RemoteKey())
			copy(want[target][offset:], data)
		}
		list.SetRemote(writes, counters.RemoteAddr()+verbs.RemoteAddr(round%2*8), counters.RemoteKey())
		n, err := client.PostSends(list, list.Len())
		require.NoError(t, err)
		require.Equal(t, list.Len(), n)
		client.expect(verbs.CompletedFetchAdd)
	}
	for i, target := range targets {
		assert.Equal(t, want[i], target.Bytes())
		assert.EqualValues(t, 3*rounds/2, binary.NativeEndian.Uint64(counters.Bytes()[8*i:]))
	}
}

func TestRDMASteadyOperationsAllocateNothing(t *testing.T) {
	eachWait(t, func(b *bench, config verbs.GroupConfig) {
		client, server := b.link(b.group(config))
		server.receives.Set(0, verbs.ReceiveRequest{Data: server.mem, Key: server.region.LocalKey()})
		var failure error
		note := func(err error) {
			if err != nil {
				failure = err
			}
		}
		next := func(p *peer) {
			_, err := p.Next(p.ctx)
			note(err)
		}
		for _, op := range []verbs.Op{verbs.OpSend, verbs.OpWrite, verbs.OpWriteImmediate, verbs.OpRead, verbs.OpFetchAdd, verbs.OpCompareSwap} {
			client.sends.Set(0, client.aim(op, nil, server.region, 0))
			received, offset := op == verbs.OpSend || op == verbs.OpWriteImmediate, 0
			allocations := testing.AllocsPerRun(40, func() {
				if received {
					_, err := server.PostReceives(server.receives, 1)
					note(err)
				}
				offset += 8
				client.sends.SetData(0, client.mem[offset:offset+8], client.region.LocalKey())
				client.sends.SetRemote(0, server.region.RemoteAddr()+verbs.RemoteAddr(offset), server.region.RemoteKey())
				_, err := client.PostSends(client.sends, 1)
				note(err)
				next(client)
				if received {
					next(server)
				}
			})
			require.NoError(b.t, failure)
			if !raceDetector { // under which sync.Pool drops items on purpose
				assert.Zero(b.t, allocations, "operation %d", op)
			}
		}
	})
}

func TestRDMAFailedRequestsTouchNoMemory(t *testing.T) {
	b := newBench(t)
	g, l := b.group(verbs.GroupConfig{})
	for name, c := range map[string]struct {
		op     verbs.Op
		access verbs.Access
		offset uint64
		revoke bool
	}{
		"write without the right":  {op: verbs.OpWrite, access: allAccess &^ verbs.AccessRemoteWrite},
		"read without the right":   {op: verbs.OpRead, access: allAccess &^ verbs.AccessRemoteRead},
		"atomic without the right": {op: verbs.OpFetchAdd, access: allAccess &^ verbs.AccessRemoteAtomic},
		"past the end":             {op: verbs.OpWrite, access: allAccess, offset: 2*half - 7},
		"revoked key":              {op: verbs.OpWrite, access: allAccess, revoke: true},
	} {
		client, server := b.link(g, l)
		copy(client.mem, seeded(6, 8))
		target := keep(server.Domain().Register(server.mem, c.access))(b)
		if c.revoke {
			require.NoError(t, target.Close())
		}
		r := client.aim(c.op, client.mem[:8], target, c.offset)
		r.ID, r.Operand = 42, 1
		client.post(r)
		completion, err := client.Next(client.ctx)
		require.ErrorIs(t, err, verbs.StatusRemoteAccess, name)
		assert.EqualValues(t, 42, completion.ID(), name)
		assert.Error(t, server.ended(), name)
		assert.Equal(t, make([]byte, 2*half), server.mem, name)
		assert.Equal(t, seeded(6, 8), client.mem[:8], name)
		_, err = client.PostSends(client.sends, 1)
		assert.ErrorIs(t, err, client.ended(), name)
	}
}

func TestRDMARefusedPostsSayWhy(t *testing.T) {
	b := newBench(t)
	client, server := b.link(b.group(verbs.GroupConfig{Capacity: verbs.Capacity{Receives: 2}}))
	many := keep(verbs.NewReceiveList(1024))(b)
	_, err := client.PostReceives(many, many.Len())
	require.ErrorIs(t, err, syscall.ENOMEM)
	assert.ErrorContains(t, err, "the queue is full")

	r := client.aim(verbs.OpWrite, client.mem, server.region, 0)
	r.Flags |= verbs.SendInline
	client.sends.Set(0, r)
	n, err := client.PostSends(client.sends, 1)
	assert.ErrorContains(t, err, "inline data")
	assert.Zero(t, n)
	client.tell(server, 1)
}

func TestRDMAMisalignedAtomicTouchesNoMemory(t *testing.T) {
	b := newBench(t)
	client, server := b.link(b.group(verbs.GroupConfig{}))
	r := client.aim(verbs.OpFetchAdd, client.mem[:8], server.region, 4)
	r.Operand = 1
	client.sends.Set(0, r)
	// A provider may refuse it, or leave that to the peer.
	if _, err := client.PostSends(client.sends, 1); err != nil {
		assert.ErrorIs(t, err, syscall.EINVAL)
		assert.ErrorContains(t, err, "8 aligned bytes")
	} else {
		_, err = client.Next(client.ctx)
		assert.ErrorIs(t, err, verbs.StatusInvalidRequest)
	}
	assert.Equal(t, make([]byte, 2*half), server.mem)
}

// setOrdinary gives a list bytes that would otherwise lie on the stack, and die with the call.
//
//go:noinline
func setOrdinary(l *verbs.SendList, want []byte, inPlace bool) {
	var data [32]byte
	copy(data[:], want)
	if inPlace {
		l.SetData(0, data[:], 0)
	} else {
		l.Set(0, verbs.SendRequest{Op: verbs.OpSend, Flags: verbs.SendSignaled | verbs.SendInline, Data: data[:]})
	}
}

func TestRDMAInlineSendOfAnOrdinarySlice(t *testing.T) {
	b := newBench(t)
	client, server := b.link(b.group(verbs.GroupConfig{Capacity: verbs.Capacity{Inline: 32}}))
	for seed := range byte(2) {
		want := seeded(seed, 32)
		setOrdinary(client.sends, want, seed > 0)
		runtime.GC()
		litter := make([][]byte, 10_000)
		for i := range litter {
			litter[i] = make([]byte, len(want))
		}
		server.receive(1, server.mem)
		_, err := client.PostSends(client.sends, 1)
		require.NoError(t, err)
		client.expect(verbs.CompletedSend)
		assert.Equal(t, want, server.mem[:server.expect(verbs.CompletedReceive).Length()])
		runtime.KeepAlive(litter)
	}
}
