package conn

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
)

func TestPeriodsUntilAnOverflow(t *testing.T) {
	const ring, usual, never = 512 << 10, 20 * time.Millisecond, 0
	for name, test := range map[string]struct {
		period
		reads []int
		want  int
	}{
		"nothing is read":              {period{}, []int{0}, 1},
		"a slow reader":                {period{}, []int{40 << 10, 40 << 10}, 2},
		"a reader that keeps up":       {period{}, []int{ring, 128 << 10, 128 << 10, 100 * ring}, never},
		"one that waits for a core":    {period{}, []int{100, ring, 100, ring, 100}, never},
		"a small ring that is emptied": {period{window: 4096}, []int{4096, 4096, 4096}, never},
		"a slow link":                  {period{unconfirmed: ring / 2}, []int{0, 100, 100, 0}, never},
		"a slow reader on RDMA":        {period{unconfirmed: 4096}, []int{4096, 4096}, 2},
		"a slow link and a deadline":   {period{unconfirmed: ring / 2, want: 2 << 20, left: usual}, []int{ring, ring}, never},
		"a call that would be late":    {period{want: 2 << 20, left: 10 * usual}, []int{200 << 10, 200 << 10}, 2},
		"a call that will be in time":  {period{want: 1 << 20, left: 10 * usual}, []int{200 << 10, 200 << 10}, never},
		"small calls near a deadline":  {period{want: 100, left: 3 * usual}, []int{200 << 10, 200 << 10}, 2},
		"a call too large for TCP":     {period{want: 1 << 30, left: 10 * usual}, []int{ring, ring, ring}, never},
	} {
		var clock stallClock
		p, got := test.period, never
		if p.length, p.usual, p.hasDeadline = usual, usual, p.left > 0; p.window == 0 {
			p.window = ring
		}
		p.unread = p.window
		for i, read := range test.reads {
			if p.read = read; clock.judge(p) && got == never {
				got = i + 1
			}
		}
		assert.Equal(t, test.want, got, name)
	}
}
