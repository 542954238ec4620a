package peer

import (
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/reason"
)

var errSilent = reason.New(reason.NoAnswer, "silent")

var backoff = Backoff{First: time.Second, Longest: 30 * time.Second}

func TestMissIsRetriedByOneCallerAtGrowingIntervals(t *testing.T) {
	var m Misses
	host := netip.MustParseAddrPort("10.0.0.1:0")
	m.Add(host, errSilent, backoff)

	var retries []int
	for second := range 100 {
		for range 3 {
			m.Add(host, errSilent, backoff) // which must not start the pauses anew
			why, due := m.Recall(host)
			require.Same(t, errSilent, why)
			if due {
				retries = append(retries, second)
			}
		}
		m.known[host].next = m.known[host].next.Add(-time.Second)
	}
	assert.Equal(t, []int{1, 3, 7, 15, 31, 61, 91}, retries)

	m.Forget(host)
	assert.Empty(t, m.known)
}

func TestMissesAreBounded(t *testing.T) {
	var m Misses
	for port := range uint16(2 * maxMisses) {
		m.Add(netip.AddrPortFrom(netip.IPv6Loopback(), port), errSilent, backoff)
	}
	assert.Len(t, m.known, maxMisses)
}
