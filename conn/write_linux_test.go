package conn_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestALargeWriteIsConfirmedAsAWhole(t *testing.T) {
	const chunks = 24
	leak.Check(t)
	network, s := sim.Start(t, sim.Seeded(1)), testnet.SimSettings()
	s.RingSize = 4 << 20
	device := network.NewDevice()
	a, b := pair(t, testnet.Between(testnet.SimTransport(device), testnet.SimTransport(network.NewDevice()), s))
	lease, before := a.Lease(), device.Counts()
	size, start := chunks*lease.Chunk, lease.Position(link.Confirmed)
	p := testnet.Payload{Seed: 2, Size: size}
	_, err := a.Write(p.Bytes())
	require.NoError(t, err)
	after := device.Counts()
	assert.EqualValues(t, size, lease.Position(link.Confirmed)-start)
	assert.GreaterOrEqual(t, after.Requests-before.Requests, chunks, "the device starts on each chunk at once")
	assert.Less(t, after.Signalled-before.Signalled, chunks/4, "the session's last messages may be among them")
	require.NoError(t, p.Verify(b))
}

func TestAWriterWaitsForHalfOfASharedRingUnlessItIsClaimed(t *testing.T) {
	leak.Check(t)
	a, _ := pair(t, sharedMemory(t))
	assert.Equal(t, ring/2, a.RoomToWaitFor())
	a.Lease().Claim()
	assert.Equal(t, ring/4, a.RoomToWaitFor())
}

func TestSmallMessagesStayInTheFirstPage(t *testing.T) {
	leak.Check(t)
	a, b := pair(t, testnet.New(testnet.SharedMemory(t).Host, testnet.Config(rdmanet.SharedMemory)))
	require.True(t, a.Lease().Direct())
	for seed := range uint64(100) {
		p := testnet.Payload{Seed: seed, Size: 1024 - int(seed)}
		_, err := a.Write(p.Bytes())
		require.NoError(t, errors.Join(err, p.Verify(b)))
		require.LessOrEqual(t, a.Reach(), 4096)
	}
}

func TestMessagesInPartsStayAtTheRingsStart(t *testing.T) {
	for _, parts := range [][]int{{4096, 100}, {4000, 100}, {100, 5000, 100}, {1500, 100}, {3000, 72}, {32 << 10, 10, 10, 10, 10}} {
		for _, answered := range []bool{true, false} {
			t.Run(fmt.Sprint(parts, answered), func(t *testing.T) {
				leak.Check(t)
				a, b := pair(t, testnet.New(testnet.SharedMemory(t).Host, testnet.Config(rdmanet.SharedMemory)))
				size := 0
				for _, n := range parts {
					size += n
				}
				for seed := range uint64(20) {
					message, first := testnet.Payload{Seed: seed, Size: size}, make([]byte, 1)
					var reader errgroup.Group
					if !answered {
						reader.Go(func() error { _, err := b.Read(first); return err })
						require.Eventually(t, a.Lease().ReaderSleeps, testnet.Patience, 100*time.Microsecond)
					}
					rest := message.Bytes()
					for _, n := range parts {
						_, err := a.Write(rest[:n])
						require.NoError(t, err)
						rest = rest[n:]
					}
					require.LessOrEqual(t, a.Reach(), 2*size+4096)

					require.NoError(t, reader.Wait())
					if answered {
						answer := testnet.Payload{Seed: seed, Size: 1}
						require.NoError(t, errors.Join(message.Verify(b), answer.Send(b), answer.Verify(a)))
					} else {
						require.NoError(t, message.Verify(io.MultiReader(bytes.NewReader(first), b)))
					}
				}
			})
		}
	}
}
