package peer

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestWriteLatencyIsAWholeRoundTrip(t *testing.T) {
	timing, err := parseLatency(output(t, "ib_write_lat"), 1000, halfTrip)
	require.NoError(t, err)
	assert.InEpsilon(t, 2*1702.09e-6, 1/timing.Rate(), 1e-6)
	assert.InDelta(t, 2*1085480*time.Nanosecond, timing.P50, 1)
	assert.InDelta(t, 2*5751150*time.Nanosecond, timing.P99, 1)

	_, err = parseLatency("Couldn't connect to 192.0.2.1:18515\n", 1000, wholeTrip)
	assert.ErrorIs(t, err, errNoResult)
}
