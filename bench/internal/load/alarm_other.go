//go:build !linux

package load

import (
	"errors"
	"time"
)

func newAlarm() (sleepUntil func(time.Time) error, err error) {
	return nil, errors.New("a paced load needs Linux's timerfd")
}
