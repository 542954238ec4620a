package conn_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/conn"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/ringbuf"
)

const ring = 4096

func sharedMemory(t *testing.T) testnet.Network {
	config := testnet.Config(rdmanet.SharedMemory)
	config.RingSize = ring
	return testnet.New(testnet.SharedMemory(t).Host, config)
}

// pair returns two ends whose session is their own, and which have each read ten bytes
// from their rings.
func pair(t *testing.T, n testnet.Network) (a, b *conn.Conn) {
	t.Helper()
	client, server := n.Pair(t)
	a, b = client.(*conn.Conn), server.(*conn.Conn)
	for _, ends := range [][2]*conn.Conn{{a, b}, {b, a}} {
		require.NoError(t, ends[0].SetDeadline(time.Now().Add(testnet.Patience)))
		ends[0].AwaitLink()
		hello := testnet.Payload{Seed: 1, Size: 10}
		_, err := ends[0].Write(hello.Bytes())
		require.NoError(t, errors.Join(err, hello.Verify(ends[1])))
	}
	return a, b
}

// liar returns a connection, and its peer to misuse.
func liar(t *testing.T) (c, peer *conn.Conn) {
	leak.Check(t)
	return pair(t, sharedMemory(t))
}

func requireReset(t *testing.T, c *conn.Conn, cause string) {
	t.Helper()
	got, err := io.ReadAll(c)
	assert.Empty(t, got)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	assert.ErrorContains(t, err, cause)
	_, err = c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET, "the error lasts")
	_, err = c.Write([]byte{1})
	require.ErrorIs(t, err, syscall.EPIPE)
}

func TestPositionOutOfRangeResets(t *testing.T) {
	for _, pos := range []ringbuf.Pos{ring + 11, 1 << 40, ^ringbuf.Pos(0)} {
		t.Run(fmt.Sprint(pos), func(t *testing.T) {
			c, peer := liar(t)
			peer.Lease().Publish(pos)
			requireReset(t, c, ringbuf.ErrProtocol.Error())
		})
	}
}

func TestCreditOutOfRangeResets(t *testing.T) {
	c, peer := liar(t)
	peer.Lease().ReturnCredit(4 * ring)
	n, err := c.Write(make([]byte, 2*ring))
	require.ErrorIs(t, err, syscall.EPIPE)
	assert.LessOrEqual(t, n, ring)
	requireReset(t, c, ringbuf.ErrProtocol.Error())
}

func TestCloseWriteBesideAWriteEndsTheStream(t *testing.T) {
	leak.Check(t)
	n := testnet.Sim(t, 1)
	for range 15 {
		a, b := pair(t, n)
		var writer errgroup.Group
		writer.Go(func() (err error) {
			for err == nil {
				_, err = a.Write([]byte("0123456789"))
			}
			return err
		})
		require.NoError(t, b.SetReadDeadline(time.Now().Add(testnet.Patience)))
		_, err := io.CopyN(io.Discard, b, 50)
		require.NoError(t, err)
		require.NoError(t, a.CloseWrite())
		_, err = io.Copy(io.Discard, b)
		require.NoError(t, err)
		require.ErrorIs(t, writer.Wait(), syscall.EPIPE)
	}
}

func TestCloseDuringAStalledCopyFailsThePeersWrite(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, sharedMemory(t))
	unread, stalled, err := os.Pipe()
	require.NoError(t, err)
	defer stalled.Close()
	var calls errgroup.Group
	calls.Go(func() error { _, err := a.WriteTo(stalled); return err })
	require.NoError(t, b.SetWriteDeadline(time.Now().Add(300*time.Millisecond)))
	_, err = b.Write(make([]byte, 8<<20))
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)

	require.NoError(t, a.Close())
	_, err = a.Read(make([]byte, 1))
	require.ErrorIs(t, err, net.ErrClosed)
	require.NoError(t, b.SetWriteDeadline(time.Now().Add(testnet.Patience)))
	_, err = b.Write(make([]byte, 64<<20))
	assert.True(t, errors.Is(err, syscall.EPIPE) || errors.Is(err, syscall.ECONNRESET), "%v", err)
	require.NoError(t, unread.Close())
	assert.Error(t, calls.Wait())
}

func TestEndBeyondTheRingIsNoEndOfStream(t *testing.T) {
	c, peer := liar(t)
	peer.Lease().End(11)
	peer.Lease().Fail(io.ErrClosedPipe, true)
	requireReset(t, c, "before all that the peer had written")
}

func TestBadRecordResets(t *testing.T) {
	for name, test := range map[string]struct {
		text  []byte
		cause string
	}{
		"garbage":           {[]byte("GET / HTTP/1.1\r\nHost: example\r\n"), "in place of a record"},
		"a gap":             {wire.Record{Offset: 11, Length: 9}.Append(nil), "goes on at byte 11 after 10"},
		"a link going back": {wire.Record{Offset: 9, Lease: 2}.Append(nil), "goes on at byte 9 after 10"},
		"more than a ring":  {wire.Record{Offset: 10, Length: wire.MaxRecord + 1}.Append(nil), "in place of a record"},
		"bytes of no lease": {wire.Record{Offset: 20, Length: 1}.Append(wire.Record{Offset: 10, Lease: 7}.Append(nil)), "goes on at byte 20 after 10"},
	} {
		t.Run(name, func(t *testing.T) {
			c, peer := liar(t)
			_, err := peer.Lifeline().Write(test.text)
			require.NoError(t, err)
			got, err := io.ReadAll(c)
			assert.Empty(t, got)
			require.ErrorIs(t, err, syscall.ECONNRESET)
			assert.ErrorContains(t, err, test.cause)
			_, err = c.Read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET, "the error lasts")
		})
	}
}

func TestRecordThatIsCutShortByAResetIsNoEndOfStream(t *testing.T) {
	c, peer := liar(t)
	_, err := peer.Lifeline().Write(append(wire.Record{Offset: 10, Length: 10}.Append(nil), "12345"...))
	require.NoError(t, err)
	got := make([]byte, 5)
	_, err = io.ReadFull(c, got)
	require.NoError(t, errors.Join(err, peer.SetLinger(0), peer.Close()))
	assert.Equal(t, "12345", string(got))
	_, err = c.Read(got)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.NotErrorIs(t, err, io.EOF)
}

func TestRandomRecordsEndInAnErrorOrTheEnd(t *testing.T) {
	leak.Check(t)
	for seed := range uint64(50) {
		r := rand.New(rand.NewPCG(seed, 0))
		c, peer := pair(t, sharedMemory(t))
		var text []byte
		for range 1 + r.IntN(8) {
			record := wire.Record{Offset: wire.Offset(r.IntN(12)), Length: r.IntN(40), Lease: wire.LeaseID(r.IntN(3) * r.IntN(2))}
			text = append(record.Append(text), testnet.Payload{Seed: seed, Size: record.Length}.Bytes()...)
		}
		_, err := peer.Lifeline().Write(text[:1+r.IntN(len(text))])
		require.NoError(t, errors.Join(err, peer.Lifeline().CloseWrite()))
		got, err := io.ReadAll(c)
		if assert.Less(t, len(got), len(text)); err != nil {
			require.ErrorIs(t, err, syscall.ECONNRESET, "seed %d", seed)
		}
	}
}

func TestImmediateOutOfRangeResets(t *testing.T) {
	for _, immediate := range []uint32{ring + 1, 1<<31 | (ring + 1), 63 << 19, 63 << 25} {
		t.Run(fmt.Sprintf("%#x", immediate), func(t *testing.T) {
			leak.Check(t)
			network, s := sim.Start(t, sim.Seeded(uint64(immediate))), testnet.SimSettings()
			s.RingSize = ring
			device := network.NewDevice()
			c, _ := pair(t, testnet.Between(testnet.SimTransport(network.NewDevice()), testnet.SimTransport(device), s))
			device.Forge(immediate)
			got, err := io.ReadAll(c)
			assert.Empty(t, got)
			require.ErrorIs(t, err, syscall.ECONNRESET)
		})
	}
}

// sharedMappings returns the start and end of each peer's shared memory.
func sharedMappings(t *testing.T) (found [][2]int64) {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	for line := range strings.Lines(string(maps)) {
		var m [2]int64
		if _, err := fmt.Sscanf(line, "%x-%x", &m[0], &m[1]); err == nil && strings.Contains(line, "memfd:rdmanet") {
			found = append(found, m)
		}
	}
	return found
}

func TestScribblingHarmsOnePeerOnly(t *testing.T) {
	leak.Check(t)
	memory, err := os.OpenFile("/proc/self/mem", os.O_RDWR, 0)
	require.NoError(t, err)
	defer memory.Close()
	a, b := pair(t, sharedMemory(t))

	for seed := range byte(15) {
		others := sharedMappings(t)
		client, server := pair(t, sharedMemory(t))
		mapping := slices.DeleteFunc(sharedMappings(t), func(m [2]int64) bool { return slices.Contains(others, m) })
		require.NotEmpty(t, mapping)
		// The victims may let go of their mappings before the noise is complete.
		size := uintptr(mapping[0][1] - mapping[0][0])
		own, _, errno := unix.Syscall6(unix.SYS_MREMAP, uintptr(mapping[0][0]), 0, size, unix.MREMAP_MAYMOVE, 0, 0)
		require.Zero(t, errno)
		var calls errgroup.Group
		victims := []*conn.Conn{client, server}
		for _, c := range victims {
			calls.Go(func() error { _, err := io.Copy(io.Discard, c); return err })
			calls.Go(func() error { _, err := io.Copy(c, rand.NewChaCha8([32]byte{seed})); return err })
		}
		noise := make([]byte, size)
		_, _ = rand.NewChaCha8([32]byte{seed, 1}).Read(noise)
		_, err := memory.WriteAt(noise, int64(own))
		require.NoError(t, err)
		_, _, errno = unix.Syscall(unix.SYS_MUNMAP, own, size, 0)
		require.Zero(t, errno)

		want, got := noise[:ring], make([]byte, ring)
		_, err = io.Copy(a, bytes.NewReader(want))
		require.NoError(t, err)
		_, err = io.ReadFull(b, got)
		require.NoError(t, err)
		require.Equal(t, want, got)

		for _, c := range victims {
			require.NoError(t, c.Close())
		}
		require.Error(t, calls.Wait())
		require.Eventually(t, func() bool { return len(sharedMappings(t)) == len(others) }, testnet.Patience, time.Millisecond)
	}
}
