package load

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestTheAlarmRingsEveryTimeAndNeverEarly(t *testing.T) {
	sleepUntil, err := newAlarm()
	require.NoError(t, err)
	for d := -10 * time.Microsecond; d < 200*time.Microsecond; d += 3 * time.Microsecond {
		due := time.Now().Add(d)
		require.NoError(t, sleepUntil(due))
		assert.False(t, time.Now().Before(due), d)
	}
}
