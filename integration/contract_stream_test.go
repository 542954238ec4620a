package integration

import (
	"encoding/binary"
	"errors"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

func interruptedWriteCountsExactly(t *testing.T, n way) {
	client, server := pair(t, n)
	// The first interruptions meet a full buffer, the later ones a moving stream.
	payload := saturate(t, client)
	rest := floodBytes()[payload.Size:][:2*mib]
	payload.Size += len(rest)
	received := start(func() error { return payload.Verify(server) })

	random := rand.New(rand.NewPCG(12, 0))
	for patience := 50 * time.Microsecond; len(rest) > 0; patience += 20 * time.Microsecond {
		require.NoError(t, client.SetWriteDeadline(time.Now().Add(time.Duration(random.Int64N(int64(patience))))))
		written, err := client.Write(rest)
		if written < len(rest) {
			_ = requireTimeout(t, err, "write")
		}
		rest = rest[written:]
	}
	require.NoError(t, await(t, received))
	require.NoError(t, client.SetWriteDeadline(time.Time{}))
	requireHealthy(t, n, client, server)
}

// record is a payload behind a 12-byte header that names it, the size of yamux's.
func record(p testnet.Payload) (header, body []byte) {
	header = binary.BigEndian.AppendUint64(nil, p.Seed)
	return binary.BigEndian.AppendUint32(header, uint32(p.Size)), p.Bytes()
}

// readRecord verifies one record and returns its seed.
func readRecord(r io.Reader) (uint64, error) {
	var header [12]byte
	if _, err := io.ReadFull(r, header[:]); err != nil {
		return 0, err
	}
	p := testnet.Payload{Seed: binary.BigEndian.Uint64(header[:]), Size: int(binary.BigEndian.Uint32(header[8:]))}
	return p.Seed, p.Verify(r)
}

func concurrentWritesDoNotInterleave(t *testing.T, n way) {
	client, server := pair(t, n)
	const writers = 4
	sizes := []int{1, 700, 70 * kib, 3, 1200 * kib, 4 * kib}
	var writing errgroup.Group
	for w := range writers {
		writing.Go(func() error {
			for i := range sizes {
				header, body := record(testnet.Payload{Seed: uint64(i*writers + w), Size: sizes[(i+w)%len(sizes)]})
				if err := write(client, append(header, body...)); err != nil {
					return err
				}
			}
			return nil
		})
	}

	var next [writers]uint64
	for range writers * len(sizes) {
		seed, err := readRecord(server)
		require.NoError(t, err)
		require.Equal(t, next[seed%writers], seed/writers, "order of writer %d", seed%writers)
		next[seed%writers]++
	}
	require.NoError(t, writing.Wait())
	requireHealthy(t, n, client, server)
}

// Small writes may be merged, but never held for a Write that does not come.
func headersAndBodiesArriveWithoutAFlush(t *testing.T, n way) {
	client, server := pair(t, n)
	random := rand.New(rand.NewPCG(13, 0))
	for round := range uint64(40) {
		burst := 1 + random.Uint64N(20)
		for i := range burst {
			header, body := record(testnet.Payload{Seed: round<<8 + i, Size: random.IntN(300)})
			require.NoError(t, errors.Join(write(client, header), write(client, body)))
		}
		for i := range burst {
			seed, err := readRecord(server)
			require.NoError(t, err)
			require.Equal(t, round<<8+i, seed)
		}
	}
	n.RequireTransport(t, client, server)
}

func steadyCallsDoNotAllocate(t *testing.T, n way) {
	client, server := pair(t, n)
	header, body := record(testnet.Payload{Seed: 14, Size: 64})
	got := make([]byte, len(header)+len(body))
	var failed error
	note := func(_ int, err error) {
		if err != nil {
			failed = err
		}
	}

	assert.Zero(t, testing.AllocsPerRun(200, func() {
		note(client.Write(header))
		note(client.Write(body))
		note(io.ReadFull(server, got))
	}), "allocations for a small message")
	later := time.Now().Add(time.Hour)
	assert.Zero(t, testing.AllocsPerRun(200, func() {
		note(0, server.SetReadDeadline(later))
		note(0, server.SetReadDeadline(longAgo))
		note(0, server.SetReadDeadline(time.Time{}))
	}), "allocations for the deadlines of one HTTP request")
	require.NoError(t, failed)
	assert.Equal(t, append(header, body...), got)
	requireHealthy(t, n, client, server)
}

// This is what net/http's server does on every request. The pauses let the
// deadline meet a Read that has not begun, one that spins, and one that is parked.
func pastDeadlineAbortsAReadAndLosesNothing(t *testing.T, n way) {
	client, server := pair(t, n)
	pauses := []time.Duration{0, 5 * time.Microsecond, 50 * time.Microsecond, 300 * time.Microsecond, 3 * time.Millisecond}
	for round := range 60 {
		reading := start(func() error { return readByte(server) })
		for begin := time.Now(); time.Since(begin) < pauses[round%len(pauses)]; {
			runtime.Gosched()
		}
		require.NoError(t, server.SetReadDeadline(longAgo))
		_ = requireTimeout(t, await(t, reading), "read")
		require.NoError(t, server.SetReadDeadline(time.Time{}))

		request := testnet.Payload{Seed: uint64(round), Size: 1 + round}
		require.NoError(t, write(client, request.Bytes()))
		require.NoError(t, request.Verify(server))
	}
	n.RequireTransport(t, client, server)
}

func pastDeadlineWakesABlockedWrite(t *testing.T, n way) {
	client, server := pair(t, n)
	taken := saturate(t, client)
	rest := floodBytes()[taken.Size:]
	writing := start(func() error {
		written, err := client.Write(rest)
		taken.Size += written
		return err
	})
	requireBlocked(t, writing)
	require.NoError(t, client.SetWriteDeadline(longAgo))
	_ = requireTimeout(t, await(t, writing), "write")

	require.NoError(t, client.SetWriteDeadline(time.Time{}))
	require.NoError(t, taken.Verify(server))
	requireHealthy(t, n, client, server)
}

func expiredDeadlineFailsReadyCallsHarmlessly(t *testing.T, n way) {
	client, server := pair(t, n)
	payload := testnet.Payload{Seed: 15, Size: 100}
	require.NoError(t, write(client, append([]byte{0}, payload.Bytes()...)))
	require.NoError(t, readByte(server)) // The rest came with this byte.

	require.NoError(t, server.SetDeadline(longAgo))
	count, err := server.Read(make([]byte, payload.Size))
	_ = requireTimeout(t, err, "read")
	assert.Zero(t, count)
	count, err = server.Write([]byte("never sent"))
	_ = requireTimeout(t, err, "write")
	assert.Zero(t, count)

	require.NoError(t, server.SetDeadline(time.Time{}))
	require.NoError(t, payload.Verify(server))
	requireHealthy(t, n, client, server)
}

func emptyCallsDoNothing(t *testing.T, n way) {
	client, server := pair(t, n)
	for _, call := range []func([]byte) (int, error){client.Read, client.Write} {
		count, err := call(nil)
		require.NoError(t, err)
		assert.Zero(t, count)
	}
	require.NoError(t, server.SetReadDeadline(time.Now().Add(20*time.Millisecond)))
	require.ErrorIs(t, readByte(server), os.ErrDeadlineExceeded, "an empty Write reached the reader")
	require.NoError(t, server.SetReadDeadline(time.Time{}))
	requireHealthy(t, n, client, server)
}

// deepBatch is what TCP takes on loopback before anybody reads.
var deepBatch = testnet.Payload{Seed: 17, Size: 2 * mib}

func batchOfMegabytesNeedsNoReader(t *testing.T, n way) {
	client, server := pair(t, n)
	for _, c := range []net.Conn{client, server} {
		require.NoError(t, await(t, start(func() error { return write(c, deepBatch.Bytes()) })))
	}
	require.NoError(t, errors.Join(deepBatch.Verify(client), deepBatch.Verify(server)))
	requireHealthy(t, n, client, server)
}

func bothSidesMayWriteBeforeReading(t *testing.T, n way) {
	payload := testnet.Payload{Seed: 16, Size: 48 * kib}
	for _, piece := range []int{payload.Size, 24} {
		client, server := pair(t, n)
		for _, c := range []net.Conn{client, server} {
			for chunk := range slices.Chunk(payload.Bytes(), piece) {
				require.NoError(t, write(c, chunk))
			}
		}
		require.NoError(t, payload.Verify(client))
		require.NoError(t, payload.Verify(server))
		n.RequireTransport(t, client, server)
	}
}
