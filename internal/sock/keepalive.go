package sock

import "time"

// MaxProbes is the largest [KeepAlive.Count] that the kernel takes.
const MaxProbes = 127

// KeepAlive is what decides when a silent connection is probed, and when it is given up.
type KeepAlive struct {
	On             bool
	Idle, Interval time.Duration
	Count          int
	// UserTimeout is TCP_USER_TIMEOUT. Unless it is zero, it takes the place of Count.
	UserTimeout time.Duration
}

// Limit returns the silence after which k, if it is on, ends a connection.
func (k KeepAlive) Limit() time.Duration {
	if k.UserTimeout > 0 {
		return max(k.UserTimeout, k.Idle+k.Interval)
	}
	return k.Idle + time.Duration(k.Count)*k.Interval
}
