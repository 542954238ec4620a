package integration

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

// Only a guest's clock may be set, so every transport is tested there.
func TestRDMADeadlinesFollowTheMonotonicClock(t *testing.T) {
	here, _ := lab.Guests(t)
	step := func(hours int) string { return fmt.Sprintf("date -s @$(($(date +%%s) + %d * 3600))", hours) }
	for _, network := range []testnet.Network{testnet.Plain(), testnet.SharedMemory(t), testnet.RDMA(t)} {
		t.Run(network.Name, func(t *testing.T) {
			leak.Check(t)
			n := wayOf(network)
			client, server := pair(t, n)
			inAnHour := time.Now().Add(time.Hour)
			require.NoError(t, client.SetDeadline(inAnHour))
			stepBack := here.Change(t, step(2), step(-2))
			require.True(t, time.Now().Round(0).After(inAnHour), "the clock has been set")
			require.NoError(t, server.SetDeadline(inAnHour))
			requireHealthy(t, n, client, server)

			soon := time.Now().Add(300 * time.Millisecond)
			require.NoError(t, client.SetReadDeadline(soon))
			stepBack()
			require.NoError(t, server.SetReadDeadline(soon))
			_ = requireTimeout(t, readByte(client), "read")
			_ = requireTimeout(t, readByte(server), "read")
			require.NoError(t, errors.Join(client.SetDeadline(time.Time{}), server.SetDeadline(time.Time{})))
			requireHealthy(t, n, client, server)
		})
	}
}
