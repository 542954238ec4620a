package sock

import (
	"cmp"
	"math"
	"net"
	"time"

	"golang.org/x/sys/unix"
)

// KeepAliveOf returns a socket's setting, with the system's defaults for what was never set.
func KeepAliveOf(c *net.TCPConn) (k KeepAlive, err error) {
	var o options
	err = control(c, func(fd int) {
		o.fd = fd
		timeout, _ := unix.GetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT) // Multipath TCP has none
		k = KeepAlive{
			On:          o.number(unix.SOL_SOCKET, unix.SO_KEEPALIVE) != 0,
			Idle:        time.Duration(o.number(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE)) * time.Second,
			Interval:    time.Duration(o.number(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL)) * time.Second,
			Count:       o.number(unix.IPPROTO_TCP, unix.TCP_KEEPCNT),
			UserTimeout: time.Duration(timeout) * time.Millisecond,
		}
	})
	return k, cmp.Or(err, o.err)
}

// SetKeepAlive applies k, as far as the socket takes it. A system's default can lie beyond
// what a socket may ask for, and then becomes the most that it may.
func SetKeepAlive(c *net.TCPConn, k KeepAlive) {
	seconds := func(d time.Duration) int { return int(min(d/time.Second, math.MaxInt16)) }
	on := 0
	if k.On {
		on = 1
	}
	_ = control(c, func(fd int) {
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT, int(min(k.UserTimeout.Milliseconds(), math.MaxInt32)))
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPCNT, min(k.Count, MaxProbes))
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPINTVL, seconds(k.Interval))
		_ = unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, on)
		// This comes last, since it sets the kernel's timer by the silence so far. A socket
		// that has been silent for longer is probed at once.
		_ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_KEEPIDLE, seconds(k.Idle))
	})
}

// Unanswered reports whether a probe has had no answer, and for how long the peer has
// been silent.
func Unanswered(c *net.TCPConn) (silence time.Duration, unanswered bool) {
	_ = control(c, func(fd int) {
		if info, err := unix.GetsockoptTCPInfo(fd, unix.IPPROTO_TCP, unix.TCP_INFO); err == nil && info.State != unix.BPF_TCP_CLOSE {
			silence, unanswered = time.Duration(min(info.Last_ack_recv, info.Last_data_recv))*time.Millisecond, info.Probes > 0
		}
	})
	return silence, unanswered
}
