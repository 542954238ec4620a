package load

import (
	"cmp"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// newAlarm returns a function with which one goroutine sleeps until a time. It waits for a
// timerfd in Go's poller, so that it wakes as a socket's reader does. Go's own timers fire up
// to 1 ms late in an idle process, because epoll_wait takes milliseconds.
func newAlarm() (sleepUntil func(time.Time) error, err error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	timer, err := os.NewFile(uintptr(fd), "timerfd").SyscallConn()
	var until time.Time
	var failed error
	// Setting the timer also clears its last expiry, so it is never read.
	over := func(fd uintptr) bool {
		left := time.Until(until)
		if left > 0 {
			failed = unix.TimerfdSettime(int(fd), 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(left))}, nil)
		}
		return left <= 0 || failed != nil
	}
	return func(t time.Time) error {
		until = t
		err := timer.Read(over)
		return cmp.Or(err, os.NewSyscallError("timerfd_settime", failed))
	}, err
}
