package settings

import (
	"errors"
	"math"
	"strconv"
	"strings"
)

// Size is an amount of memory in bytes.
type Size int64

// Units of Size.
const (
	KiB Size = 1 << 10
	MiB Size = 1 << 20
	GiB Size = 1 << 30
	TiB Size = 1 << 40
)

var sizeUnits = []struct {
	letter string
	size   Size
}{{"T", TiB}, {"G", GiB}, {"M", MiB}, {"K", KiB}}

// String gives the size in the largest unit that divides it.
func (s Size) String() string {
	for _, u := range sizeUnits {
		if s != 0 && s%u.size == 0 {
			return strconv.FormatInt(int64(s/u.size), 10) + " " + u.letter + "iB"
		}
	}
	return strconv.FormatInt(int64(s), 10) + " B"
}

// parseSize reads sizes such as 262144, 256K, 256 kb, 256Ki and 0.25MiB. Every
// unit is a power of 1024.
func parseSize(text string) (Size, error) {
	number, unit := strings.TrimSuffix(strings.ToUpper(text), "B"), Size(1)
	for _, u := range sizeUnits {
		if rest, ok := strings.CutSuffix(strings.TrimSuffix(number, "I"), u.letter); ok {
			number, unit = rest, u.size
			break
		}
	}
	n, err := strconv.ParseFloat(strings.TrimSpace(number), 64)
	bytes := n * float64(unit)
	if err != nil || math.IsNaN(bytes) || bytes < 1 || bytes > 1<<60 {
		return 0, errors.New("want a size such as 256K, 8MiB or 262144")
	}
	return Size(bytes), nil
}
