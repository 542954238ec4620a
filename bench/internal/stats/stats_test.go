package stats

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestMedian(t *testing.T) {
	values := []time.Duration{90, 10, 20}
	assert.Equal(t, time.Duration(20), Median(values))
	assert.Equal(t, []time.Duration{90, 10, 20}, values, "the rounds keep their order")
	assert.Equal(t, time.Duration(25), Median(append(values, 30)))
	assert.Zero(t, Median[float64](nil))
}

func TestPercentile(t *testing.T) {
	var sorted []time.Duration
	for i := range time.Duration(200) {
		sorted = append(sorted, i+1)
	}
	for percent, want := range map[float64]time.Duration{0: 1, 50: 100, 99: 198, 100: 200} {
		assert.Equal(t, want, Percentile(sorted, percent))
	}
	assert.Equal(t, time.Duration(1), Percentile(sorted[:1], 99))
	assert.Zero(t, Percentile(sorted[:0], 99))
}

func TestRatiosAreTakenWithinARound(t *testing.T) {
	// The ratio of the medians would be 4.
	assert.Equal(t, Ratio{Spread: Spread{Median: 2, Min: 1, Max: 8}}, Ratios([]float64{10, 40, 80}, []float64{10, 20, 10}))
}

func TestTheIntervalHasTheSignTestsRanks(t *testing.T) {
	for n, want := range map[int]*Interval{
		MinForInterval - 1: nil, MinForInterval: {1, 6}, 8: {1, 8}, 9: {2, 8}, 15: {4, 12}, 20: {6, 15}, 100: {40, 61}, 2000: {956, 1045},
	} {
		var ranks, ones []float64
		for i := range n {
			ranks, ones = append(ranks, float64(n-i)), append(ones, 1)
		}
		assert.Equal(t, want, Ratios(ranks, ones).Interval, n)
	}
}
