package rma_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/leak"
	"github.com/go-rdma/rdma/internal/testnet"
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
