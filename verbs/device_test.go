package verbs_test

import (
	"net/netip"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/verbs"
)

func TestRDMADevicesDescribeTheOneInUse(t *testing.T) {
	b := newBench(t)
	id := b.listen()
	devices, err := verbs.Devices()
	require.NoError(t, err)
	i := slices.IndexFunc(devices, func(d verbs.Device) bool { return d.Name == id.Context().Name() })
	require.GreaterOrEqual(t, i, 0)
	limits, err := id.Context().Limits()
	require.NoError(t, err)
	assert.Equal(t, limits, devices[i].Limits)
	assert.Positive(t, limits.Requests)
	port := devices[i].Ports[id.DevicePort()-1]
	assert.Equal(t, verbs.PortActive, port.State)
	assert.GreaterOrEqual(t, port.MTU, 256)
	require.NotEmpty(t, devices[i].GIDs)
	if port.Ethernet {
		assert.True(t, slices.ContainsFunc(devices[i].GIDs, func(g verbs.GID) bool {
			return g.Addr.Unmap() == b.addr && g.Port == id.DevicePort() && g.Type == verbs.GIDRoCEv2 && g.Interface > 0
		}), "%+v", devices[i].GIDs)
	}
}

// nextAsync waits for an event of one type.
func nextAsync(t *testing.T, ch *verbs.AsyncChannel, kind verbs.AsyncEventType) verbs.AsyncEvent {
	t.Helper()
	defer time.AfterFunc(patience, func() { _ = ch.Close() }).Stop()
	for {
		e, err := ch.Next()
		require.NoError(t, err, "waiting for: %v", kind)
		if e.Type == kind {
			return e
		}
	}
}

func TestRDMAEveryAsyncChannelGetsEveryEvent(t *testing.T) {
	here, _ := lab.Guests(t)
	b := newBench(t)
	device := b.listen().Context()
	first, second, closed := keep(device.NewAsyncChannel())(b), keep(device.NewAsyncChannel())(b), keep(device.NewAsyncChannel())(b)
	require.NoError(t, closed.Close())
	here.AddAddress(t, netip.MustParsePrefix("192.0.2.77/24"))
	assert.EqualValues(t, 1, nextAsync(t, first, verbs.AsyncGIDChange).Port)
	assert.EqualValues(t, 1, nextAsync(t, second, verbs.AsyncGIDChange).Port)
	_, err := closed.Next()
	assert.ErrorIs(t, err, verbs.ErrClosed)
}
