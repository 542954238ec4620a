package verbs_test

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/verbs"
)

func TestRDMASharedReceiveQueueServesSeveralConnections(t *testing.T) {
	const receives, slot = 6, 1024
	b := newBench(t)
	device := b.listen().Context()
	async := keep(device.NewAsyncChannel())(b)
	b.domain = keep(device.NewProtectionDomain())(b)
	b.shared = keep(b.domain.NewSharedReceiveQueue(receives))(b)
	assert.GreaterOrEqual(t, b.shared.Capacity(), receives)
	pool, list := keep(b.domain.Allocate(receives*slot, verbs.AccessLocalWrite))(b), keep(verbs.NewReceiveList(receives))(b)
	for i := range receives {
		list.Set(i, verbs.ReceiveRequest{ID: verbs.RequestID(i), Data: pool.Bytes()[i*slot:][:slot], Key: pool.LocalKey()})
	}
	n, err := b.shared.PostReceives(list, receives)
	require.NoError(t, err)
	require.Equal(t, receives, n)
	require.NoError(t, b.shared.Arm(2))

	var clients, servers [2]*side
	for i := range clients {
		clients[i], servers[i] = b.connect()
	}
	for i := range receives {
		client, server, message := clients[i%2], servers[i%2], seeded(byte(i), 100*(i+1))
		client.sends.Set(0, verbs.SendRequest{Op: verbs.OpSend, Flags: verbs.SendSignaled, Data: client.mem[:copy(client.mem, message)], Key: client.region.LocalKey()})
		_, err := client.pair.PostSends(client.sends, 1)
		require.NoError(t, err)
		require.NoError(t, client.next(t).Err())
		c := server.next(t)
		require.NoError(t, c.Err())
		assert.Equal(t, server.pair.Number(), c.QueuePair())
		assert.Equal(t, message, pool.Bytes()[c.ID()*slot:][:c.Length()])
	}
	assert.Same(t, b.shared, nextAsync(t, async, verbs.AsyncSharedReceivesLow).SharedReceives)

	_, err = servers[0].pair.PostReceives(list, 1)
	assert.ErrorContains(t, err, "shared receive queue")
	assert.ErrorIs(t, b.shared.Arm(0), syscall.EINVAL)
	_, err = b.domain.NewSharedReceiveQueue(0)
	assert.ErrorIs(t, err, syscall.EINVAL)
	_, err = b.listen().NewQueuePair(verbs.QueuePairConfig{
		Domain: keep(device.NewProtectionDomain())(b), SharedReceives: b.shared,
		SendCompletions: servers[0].queue, ReceiveCompletions: servers[0].queue,
	})
	assert.ErrorContains(t, err, "in the queue pair's domain")

	b.close()
	_, err = b.shared.PostReceives(keep(verbs.NewReceiveList(1))(b), 1)
	assert.ErrorIs(t, err, verbs.ErrClosed)
}
