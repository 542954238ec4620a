package conn_test

import (
	"bytes"
	"errors"
	"io"
	"os"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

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

func onBothLinks(t *testing.T, test func(*testing.T, testnet.Network)) {
	t.Run("shm", func(t *testing.T) { leak.Check(t); test(t, testnet.SharedMemory(t)) })
	t.Run("sim", func(t *testing.T) { leak.Check(t); test(t, testnet.Sim(t, 3)) })
}

func writeAll(c io.Writer, p testnet.Payload) error {
	_, err := c.Write(p.Bytes())
	return err
}

func TestOverflowKeepsTheLink(t *testing.T) { onBothLinks(t, overflowKeepsTheLink) }

func TestRDMAOverflowKeepsTheLink(t *testing.T) {
	leak.Check(t)
	overflowKeepsTheLink(t, testnet.RDMA(t))
}

func overflowKeepsTheLink(t *testing.T, n testnet.Network) {
	a, b := pair(t, n)
	kind, lease, before := transport.Kind(n.Transport), a.Lease(), rdmanet.Stats()
	for round := range uint64(3) {
		was := a.Stream().Traffic()
		batch := testnet.Payload{Seed: round, Size: 2<<20 + int(round)}
		require.NoError(t, errors.Join(writeAll(a, batch), writeAll(b, batch)), "nobody reads yet")
		require.NoError(t, errors.Join(batch.Verify(a), batch.Verify(b)))
		assert.Greater(t, a.Stream().Traffic().Overflow.Written, was.Overflow.Written)

		byLink := a.Stream().Traffic().By[kind]
		require.Eventually(t, func() bool {
			message := testnet.Payload{Seed: round, Size: 100}
			now := a.Stream().Traffic().By[kind]
			return assert.NoError(t, errors.Join(writeAll(a, message), message.Verify(b), writeAll(b, message), message.Verify(a))) &&
				now.Written > byLink.Written && now.Read > byLink.Read
		}, testnet.Patience, time.Millisecond, "both directions go back to the ring")
	}
	assert.Same(t, lease, a.Lease())
	assert.Equal(t, rdmanet.Info{Transport: n.Transport, Device: rdmanet.Inspect(a).Device, RingSize: len(lease.Out)}, rdmanet.Inspect(a))
	after := rdmanet.Stats()
	assert.Equal(t, before.Transports[rdmanet.TCP], after.Transports[rdmanet.TCP], "overflow is counted apart")
	assert.Equal(t, after.OverflowWritten-before.OverflowWritten, after.OverflowRead-before.OverflowRead)
}

func TestOverflowEndsInEveryByte(t *testing.T) {
	for name, end := range map[string]func(*conn.Conn) error{
		"Close":      (*conn.Conn).Close,
		"CloseWrite": (*conn.Conn).CloseWrite,
		"a failure": func(c *conn.Conn) error {
			c.Lease().Fail(errors.New("injected fault"), true)
			return c.CloseWrite()
		},
	} {
		t.Run(name, func(t *testing.T) {
			onBothLinks(t, func(t *testing.T, n testnet.Network) {
				a, b := pair(t, n)
				batch := testnet.Payload{Seed: 4, Size: 2 << 20}
				require.NoError(t, errors.Join(writeAll(a, batch), end(a)))
				require.NotZero(t, a.Stream().Traffic().Overflow.Written)
				require.NoError(t, batch.VerifyAll(b))
			})
		})
	}
}

// With a small ring and a reader that pauses, runs end and begin at every kind of offset.
func TestReaderThatPausesGetsEveryByte(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	require.NoError(t, errors.Join(a.SetWriteBuffer(16<<10), b.SetReadBuffer(64<<10)))
	payload, reads := testnet.Payload{Seed: 5, Size: 4 << 20}, 0
	var writer errgroup.Group
	writer.Go(func() error { return errors.Join(payload.Send(a), a.CloseWrite()) })
	require.NoError(t, payload.VerifyAll(readerFunc(func(p []byte) (int, error) {
		if reads++; reads%100 == 0 {
			time.Sleep(45 * time.Millisecond)
		}
		return b.Read(p)
	})))
	require.NoError(t, writer.Wait())
	assert.NotZero(t, b.Stream().Traffic().Overflow.Read)
}

func TestSlowReaderHoldsNoWriteUpAndCatchesUp(t *testing.T) {
	onBothLinks(t, slowReaderHoldsNoWriteUpAndCatchesUp)
}

func TestRDMASlowReaderHoldsNoWriteUpAndCatchesUp(t *testing.T) {
	leak.Check(t)
	slowReaderHoldsNoWriteUpAndCatchesUp(t, testnet.RDMA(t))
}

func slowReaderHoldsNoWriteUpAndCatchesUp(t *testing.T, n testnet.Network) {
	a, b := pair(t, n)
	batch := testnet.Payload{Seed: 8, Size: 2 << 20}
	var written atomic.Bool
	var writer errgroup.Group
	writer.Go(func() error { defer written.Store(true); return writeAll(a, batch) })
	readMeanwhile := 0
	require.NoError(t, batch.Verify(readerFunc(func(p []byte) (int, error) {
		if written.Load() {
			return b.Read(p)
		}
		// The system call is not late when Go's timers are.
		_ = unix.Nanosleep(&unix.Timespec{Nsec: 1e6}, nil)
		n, err := b.Read(p[:min(len(p), 512)])
		readMeanwhile += n
		return n, err
	})))
	require.NoError(t, writer.Wait())
	assert.Less(t, readMeanwhile, batch.Size/4, "the write has waited for its reader")

	// The reader is fast now. Only a pause of the machine has a transfer overflow.
	bulk := testnet.Payload{Seed: 9, Size: 4 << 20}
	data, got := bulk.Bytes(), make([]byte, bulk.Size)
	for overflowed := true; overflowed; {
		before := a.Stream().Traffic().Overflow.Written
		writer.Go(func() error { _, err := a.Write(data); return err })
		_, err := io.ReadFull(b, got)
		require.NoError(t, errors.Join(err, writer.Wait()), "no transfer has stayed on the link")
		require.True(t, bytes.Equal(data, got))
		overflowed = a.Stream().Traffic().Overflow.Written > before
	}
}

func TestWriterIsPatientOnlyWhileTheLastOverflowIsUnread(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	require.NoError(t, errors.Join(a.SetWriteBuffer(1<<20), b.SetReadBuffer(32<<10)))
	batch, next := testnet.Payload{Seed: 10, Size: 256 << 10}, testnet.Payload{Seed: 11, Size: 100}
	periodAfterReading := func(size int) float64 {
		got := make([]byte, batch.Size)
		require.NoError(t, writeAll(a, batch))
		_, err := io.ReadFull(b, got[:size])
		require.NoError(t, err)
		a.AwaitLink()
		require.NoError(t, writeAll(a, next))
		period := a.StallPeriod()
		_, err = io.ReadFull(b, got[size:])
		require.NoError(t, errors.Join(err, next.Verify(b), batch.VerifyAll(bytes.NewReader(got))))
		return period
	}
	assert.InDelta(t, 1, periodAfterReading(batch.Size), 0.01)
	assert.InDelta(t, 12, periodAfterReading(2*ring), 0.01)
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

func TestClaimedLinkNeverOverflows(t *testing.T) {
	leak.Check(t)
	a, _ := pair(t, sharedMemory(t))
	require.NotNil(t, a.Poller().Claim())
	require.NoError(t, a.SetWriteDeadline(time.Now().Add(100*time.Millisecond)))
	n, err := a.Write(testnet.Payload{Seed: 6, Size: 2 * ring}.Bytes())
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	assert.Equal(t, ring, n)
}

// resident returns how much of a ring takes memory.
func resident(t *testing.T, memory []byte) (n int) {
	pages := make([]byte, len(memory)/os.Getpagesize())
	_, _, errno := unix.Syscall(unix.SYS_MINCORE, uintptr(unsafe.Pointer(&memory[0])), uintptr(len(memory)), uintptr(unsafe.Pointer(&pages[0])))
	assert.Zero(t, errno)
	for _, page := range pages {
		n += int(page&1) * os.Getpagesize()
	}
	return n
}

func TestMemoryFollowsTheBytesInFlight(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, testnet.SharedMemory(t))
	out, seed := a.Lease().Out, uint64(0)
	few := max(16<<10, os.Getpagesize())
	trickle := func() {
		seed++
		message := testnet.Payload{Seed: seed, Size: 4096}
		assert.NoError(t, errors.Join(writeAll(a, message), message.Verify(b)))
	}
	for range 300 {
		trickle()
		require.LessOrEqual(t, resident(t, out), few)
	}
	burst := testnet.Payload{Seed: 7, Size: len(out)}
	require.NoError(t, writeAll(a, burst))
	require.Equal(t, len(out), resident(t, out))
	require.NoError(t, burst.Verify(b))
	require.Eventually(t, func() bool { trickle(); return resident(t, out) <= few }, testnet.Patience, 5*time.Millisecond, "a trickle gives the burst's pages back")
	require.Eventually(t, func() bool { return resident(t, out) <= max(8<<10, os.Getpagesize()) }, testnet.Patience, 5*time.Millisecond, "and so does silence")
}
