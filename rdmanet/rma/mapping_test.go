package rma_test

import (
	"context"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

func TestAgentStandsInPastTheMappingLimits(t *testing.T) {
	const size = 4096
	for name, limit := range map[string]struct{ count, bytes int }{"count": {2, 100 * size}, "bytes": {100, 3*size - 1}} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			rma.AllowMappings(t, limit.count, limit.bytes)
			user, owner := pair(t, testnet.SharedMemory(t), nil)
			otherUser, otherOwner := pair(t, testnet.SharedMemory(t), nil)
			region := allocate(t, size)
			first := expose(t, owner, region, rma.Read|rma.Write)
			assert.True(t, user.Direct(first))
			assert.True(t, otherUser.Direct(expose(t, otherOwner, region, rma.Read)))
			for i := range 100 { // more descriptors than a link keeps unclaimed
				key := expose(t, owner, region, rma.Read|rma.Write)
				require.False(t, user.Direct(key))
				roundTrip(t, user, key, i)
			}
			require.NoError(t, owner.Revoke(patient(t), first))
			assert.True(t, user.Direct(expose(t, owner, allocate(t, size), rma.Read)))
		})
	}
}

func TestBurstOfExposuresIsAllMapped(t *testing.T) {
	leak.Check(t)
	user, owner := pair(t, testnet.SharedMemory(t), nil)
	region, ctx := allocate(t, 4096), patient(t)
	keys := make([]rma.Key, 1000) // more than the peer holds unclaimed, or its socket unread
	var burst tasks.Group
	for i := range keys {
		burst.Go(func() {
			var err error
			keys[i], err = owner.Expose(ctx, region, rma.Read|rma.Write)
			assert.NoError(t, err)
		})
	}
	burst.Wait()
	for i, key := range keys {
		require.True(t, user.Direct(key), "key %d", i)
	}
}

func TestAbandonedExposuresHoldUpNoOther(t *testing.T) {
	leak.Check(t)
	user, owner := pair(t, testnet.SharedMemory(t), nil)
	region, closed := allocate(t, 4096), allocate(t, 4096)
	require.NoError(t, closed.Close())
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	for range 1000 {
		_, _ = owner.Expose(ended, region, rma.Read) // the peer may answer in time
		_, err := owner.Expose(patient(t), closed, rma.Read)
		require.ErrorIs(t, err, rma.ErrClosed)
	}
	assert.True(t, user.Direct(expose(t, owner, region, rma.Read)))
}
