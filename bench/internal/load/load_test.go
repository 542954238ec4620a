package load

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// sleeper takes a microsecond for a call, and a hundred for every twentieth.
type sleeper struct{ calls uint64 }

func (s *sleeper) Call() error {
	if s.calls++; s.calls%20 == 0 {
		time.Sleep(99 * time.Microsecond)
	}
	time.Sleep(time.Microsecond)
	return nil
}

type slowConfirmer struct{ sleeper }

func (s *slowConfirmer) Confirm() error {
	s.calls++
	time.Sleep(time.Second)
	return nil
}

func TestSamplingCountsEveryCallAndFindsTheTail(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s sleeper
		client, err := New(1, func() (Caller, error) { return &s, nil })
		require.NoError(t, err)
		warmUp, err := client.Run(time.Millisecond)
		require.NoError(t, err)
		timing, err := client.Run(100 * time.Millisecond)
		require.NoError(t, err)
		assert.Equal(t, s.calls, warmUp.Ops+timing.Ops)
		assert.Equal(t, time.Microsecond, timing.P50)
		assert.Equal(t, 100*time.Microsecond, timing.P99)
	})
}

func TestTheClockRunsUntilTheServerConfirms(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var s slowConfirmer
		client, err := New(1, func() (Caller, error) { return &s, nil })
		require.NoError(t, err)
		timing, err := client.Run(time.Millisecond)
		require.NoError(t, err)
		assert.Equal(t, s.calls, timing.Ops)
		assert.Greater(t, timing.Elapsed, time.Second)
		assert.Zero(t, timing.P50)
	})
}
