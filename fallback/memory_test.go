package fallback

import (
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/transport"
)

var errSilent = reason.New(reason.NoAnswer, "silent")

func TestMissIsRetriedByOneCallerAtGrowingIntervals(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var m misses
		host := hostOf(transport.RDMA, netip.MustParseAddr("10.0.0.1"))
		require.True(t, m.add(host, errSilent))
		require.False(t, m.add(host, errSilent))

		var retries []int
		for second := range 100 {
			for range 3 {
				why, due := m.recall(host)
				require.Same(t, errSilent, why)
				if due {
					retries = append(retries, second)
				}
			}
			time.Sleep(time.Second)
		}
		assert.Equal(t, []int{1, 3, 7, 15, 31, 61, 91}, retries)

		m.forget(host)
		assert.Nil(t, m.skip(host))
	})
}

func TestMissesAreBounded(t *testing.T) {
	var m misses
	for port := range uint16(2 * maxMisses) {
		m.add(destination{addr: netip.AddrPortFrom(netip.IPv6Loopback(), port)}, errSilent)
	}
	assert.Len(t, m.known, maxMisses)
}

func TestBoundPortsAreCappedUntilTimeWaitEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var p ports
		for p.check() == nil {
			p.take()
		}
		assert.Equal(t, max(1, maxBound()), p.bound.Load())
		assert.Equal(t, reason.Busy, reason.Of(p.check()).Code)

		p.release(true)
		time.Sleep(timeWait - time.Second)
		require.Error(t, p.check())
		time.Sleep(2 * time.Second)
		require.NoError(t, p.check())
	})
}
