// Package stats sums up repeated measurements.
package stats

import (
	"math"
	"slices"
	"time"
)

// Number is a kind of value that can be summed up.
type Number interface{ ~float64 | time.Duration }

// Spread is the middle and the ends of some values.
type Spread struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

// SpreadOf returns the spread of at least one value.
func SpreadOf(values []float64) Spread {
	return Spread{Median: Median(values), Min: slices.Min(values), Max: slices.Max(values)}
}

// Ratios returns the spread of a[i]/b[i]. Dividing within a round cancels what
// slowed the whole machine down during it.
func Ratios(a, b []float64) Spread {
	ratios := make([]float64, len(a))
	for i := range a {
		ratios[i] = a[i] / b[i]
	}
	return SpreadOf(ratios)
}

// Median returns the middle value, the mean of the middle two, or zero for none.
func Median[T Number](values []T) T {
	if len(values) == 0 {
		return 0
	}
	sorted := slices.Sorted(slices.Values(values))
	return (sorted[(len(sorted)-1)/2] + sorted[len(sorted)/2]) / 2
}

// Percentile returns the least of the sorted values that percent of them do not
// exceed, or zero for none.
func Percentile[T Number](sorted []T, percent float64) T {
	if len(sorted) == 0 {
		return 0
	}
	rank := int(math.Ceil(percent * float64(len(sorted)) / 100))
	return sorted[max(rank, 1)-1]
}
