package conn_test

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/rdmanet"
)

func rawOf(t *testing.T, c net.Conn) syscall.RawConn {
	t.Helper()
	raw, err := c.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	return raw
}

// halfRaw makes half of its calls by system calls, at random.
type halfRaw struct {
	c      net.Conn
	raw    syscall.RawConn
	random *rand.Rand
}

func (h halfRaw) Read(p []byte) (n int, err error) {
	if h.random.IntN(2) == 0 {
		return h.c.Read(p)
	}
	rawErr := h.raw.Read(func(fd uintptr) bool {
		n, err = unix.Read(int(fd), p)
		return !errors.Is(err, unix.EAGAIN)
	})
	if n == 0 && len(p) > 0 {
		err = io.EOF
	}
	return max(n, 0), cmp.Or(rawErr, err)
}

func (h halfRaw) Write(p []byte) (total int, err error) {
	if h.random.IntN(2) == 0 {
		return h.c.Write(p)
	}
	rawErr := h.raw.Write(func(fd uintptr) bool {
		for err = nil; total < len(p) && err == nil; {
			var n int
			n, err = unix.Write(int(fd), p[total:])
			total += max(n, 0)
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return total, cmp.Or(rawErr, err)
}

// crossSwitches passes bytes while the stream takes its first link, leaves it, and takes another.
func crossSwitches(t *testing.T, writer, reader net.Conn, open func(), fast rdmanet.Transport, seed uint64) {
	w := halfRaw{writer, rawOf(t, writer), rand.New(rand.NewPCG(seed, 1))}
	r := halfRaw{reader, rawOf(t, reader), rand.New(rand.NewPCG(seed, 2))}
	deadline := time.Now().Add(testnet.Patience)
	require.NoError(t, errors.Join(writer.SetDeadline(deadline), reader.SetDeadline(deadline)))
	defer rdmanet.Resume(fast)
	pass := func(midway func()) {
		seed++
		payload := testnet.Payload{Seed: seed, Size: 300 * kib}
		var calls errgroup.Group
		calls.Go(func() error { return payload.Send(w) })
		calls.Go(func() error { return payload.Verify(r) })
		time.Sleep(time.Duration(seed%5) * 100 * time.Microsecond)
		midway()
		require.NoError(t, calls.Wait())
	}
	for _, step := range []struct {
		change func()
		to     rdmanet.Transport
	}{{open, fast}, {func() { rdmanet.Drain(fast) }, rdmanet.TCP}, {func() { rdmanet.Resume(fast) }, fast}} {
		pass(step.change)
		for moved := 0; moved < 300*kib; {
			before, _ := trafficOf(reader, transport.Kind(step.to))
			pass(func() {})
			after, _ := trafficOf(reader, transport.Kind(step.to))
			moved = after - before
		}
	}
	require.NoError(t, writer.Close())
	require.NoError(t, testnet.Payload{}.VerifyAll(r))
}

func TestRawCallsCrossSwitches(t *testing.T) {
	for seed := range uint64(4) {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			leak.Check(t)
			writer, reader, open := latePair(t)
			if seed%2 == 1 {
				writer, reader = reader, writer
			}
			crossSwitches(t, writer, reader, open, rdmanet.SharedMemory, seed<<8+seed)
		})
	}
	t.Run("sim", func(t *testing.T) {
		leak.Check(t)
		writer, reader := testnet.Sim(t, 4).Pair(t)
		crossSwitches(t, writer, reader, func() {}, rdmanet.RDMA, 1)
	})
}

func TestRDMARawCallsCrossSwitches(t *testing.T) {
	writer, reader := testnet.RDMA(t).Pair(t)
	crossSwitches(t, writer, reader, func() {}, rdmanet.RDMA, 1)
}

func TestWhatARawReadLeavesComesBeforeTheRing(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	_, err := a.Write([]byte("abc"))
	require.NoError(t, err)
	require.NoError(t, rawOf(t, b).Read(func(uintptr) bool { return true }))

	got := make([]byte, 1)
	// The last message of set-up may come only now, and TryRead does not wait for the chores that follow it.
	require.Eventually(t, func() bool { return b.Poller().TryRead(got, 1) == 1 }, testnet.Patience, time.Millisecond, "with an empty ring")
	assert.Equal(t, "a", string(got))
	_, err = a.Write([]byte("d"))
	require.NoError(t, err)
	lent, err := b.Lender().Peek()
	require.NoError(t, err)
	require.Nil(t, lent)

	got = make([]byte, 2)
	_, err = io.ReadFull(b, got)
	require.NoError(t, err)
	assert.Equal(t, "bc", string(got))
	lent, err = b.Lender().Peek()
	require.NoError(t, err)
	assert.Equal(t, "d", string(lent))
	b.Lender().Discard(1)
}

func TestKeepAliveThatControlSetsHolds(t *testing.T) {
	for name, meanwhile := range map[string]bool{"while busy": false, "while becoming busy": true} {
		t.Run(name, func(t *testing.T) {
			p := checkedPair(t, sharedMemory(t), off)
			if !meanwhile {
				p.check(1)
				p.require(t, probing)
			}
			require.NoError(t, rawOf(t, p.a).Control(func(fd uintptr) {
				assert.Equal(t, asSet(off), keepAliveOf(t, p.a), "Control sees the program's setting")
				if meanwhile {
					p.check(1)
				}
				assert.NoError(t, errors.Join(
					unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, 20_000),
					unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, 99),
				))
			}))
			busy, idle := probing, asSet(off)
			busy.UserTimeout, idle.UserTimeout, idle.Idle = 50*time.Second, 20*time.Second, 99*time.Second
			assert.Equal(t, busy, keepAliveOf(t, p.a))
			p.check(conn.BusyChecks)
			assert.Equal(t, idle, keepAliveOf(t, p.a))
		})
	}
}

func TestRawWriteBeyondTheRingOutlastsItsDeadline(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	payload := testnet.Payload{Seed: 3, Size: 4 * ring}
	require.NoError(t, rawOf(t, a).Write(func(fd uintptr) bool {
		n, err := unix.Write(int(fd), payload.Bytes())
		assert.NoError(t, errors.Join(err, a.SetWriteDeadline(time.Now())))
		assert.Equal(t, payload.Size, n)
		return true
	}))
	_, err := a.Write([]byte{1})
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.NoError(t, errors.Join(a.Close(), payload.VerifyAll(b)))
}

func TestCopyNToASocketReadsNothingAhead(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	near, _ := plainEnds(t)
	require.NoError(t, testnet.Payload{Seed: 4, Size: 1000}.Send(a))
	before, _ := trafficOf(b, transport.SharedMemory)
	_, err := io.CopyN(near, b, 100)
	require.NoError(t, err)
	after, _ := trafficOf(b, transport.SharedMemory)
	assert.Equal(t, 100, after-before)
}
