package load

import (
	"math/rand/v2"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// staller takes a microsecond for a call, but stall for the thousandth.
type staller struct {
	calls uint64
	stall time.Duration
}

func (s *staller) Call() error {
	if s.calls++; s.calls == 1000 {
		time.Sleep(s.stall)
	}
	time.Sleep(time.Microsecond)
	return nil
}

func pacedInBubble(c Caller, seed uint64) *Paced {
	return &Paced{[]Caller{c}, 10_000, rand.New(rand.NewPCG(seed, 0)), func(t time.Time) error {
		time.Sleep(time.Until(t))
		return nil
	}}
}

func TestTheScheduleIsSeededAndPoisson(t *testing.T) {
	due := pacedInBubble(nil, 1).schedule(time.Second)
	assert.Equal(t, due, pacedInBubble(nil, 1).schedule(time.Second))
	assert.NotEqual(t, due, pacedInBubble(nil, 2).schedule(time.Second))
	assert.InEpsilon(t, 10_000, len(due), 0.03)
	var gaps []time.Duration
	for i := range due[1:] {
		gaps = append(gaps, due[i+1]-due[i])
	}
	// These are ln 2 and ln 100 times the mean gap.
	assert.InEpsilon(t, 69*time.Microsecond, WaitOf(gaps).P50, 0.05)
	assert.InEpsilon(t, 461*time.Microsecond, WaitOf(gaps).P99, 0.1)
}

func TestAStallCountsForEveryOperationThatFellDueInIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := staller{stall: 100 * time.Millisecond}
		timing, err := pacedInBubble(&s, 1).Run(time.Second)
		require.NoError(t, err)
		assert.Equal(t, s.calls, timing.Ops)
		assert.Equal(t, time.Microsecond, timing.P50)
		assert.InEpsilon(t, 90*time.Millisecond, timing.P99, 0.05)
		assert.Zero(t, timing.Pace.Lag.P99)
	})
}
