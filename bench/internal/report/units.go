package report

import (
	"math"
	"strconv"
	"strings"
)

// digits gives v to three significant digits, or as a whole number if it has more.
func digits(v float64) string {
	if v <= 0 {
		return "0"
	}
	decimals := 2 - int(math.Floor(math.Log10(v/0.9995)))
	return strconv.FormatFloat(v, 'f', max(decimals, 0), 64)
}

// scaled gives v in the largest of the units that fits, each 1000 times the last.
func scaled(v float64, units ...string) string {
	for v >= 999.5 && len(units) > 1 {
		v, units = v/1000, units[1:]
	}
	return digits(v) + units[0]
}

// withoutZeros shortens a power of ten from "1.00 ms" to "1 ms".
var withoutZeros = strings.NewReplacer(".00 ", " ", ".0 ", " ").Replace

func count(v float64) string { return scaled(v, "", " k", " M", " G") }

func perSecond(v float64) string { return scaled(v, " /s", " k/s", " M/s", " G/s") }

// nanoseconds gives a time, or nothing for zero, which stands for unknown.
func nanoseconds(v float64) string {
	if v == 0 {
		return ""
	}
	return scaled(v, " ns", " µs", " ms", " s")
}

// bandwidth gives bytes per second in decimal units, or nothing for zero.
func bandwidth(v float64) string {
	if v == 0 {
		return ""
	}
	return scaled(v, " B/s", " kB/s", " MB/s", " GB/s")
}
