package conn

import (
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/sock"
)

// deadlineSetter is a socket's SetReadDeadline or SetWriteDeadline.
type deadlineSetter func(*net.TCPConn, time.Time) error

// setSocketDeadline can fail only on a closed socket, whose calls fail anyway.
func (h *half) setSocketDeadline(t time.Time) { _ = h.setter(h.socket, t) }

func (h *half) setDeadline(t time.Time) error {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	return h.replaceDeadline(t)
}

// replaceDeadline is that for a caller that holds deadlineMu.
func (h *half) replaceDeadline(t time.Time) error {
	if h.has(closed) {
		return net.ErrClosed
	}
	if h.timer != nil && !h.deadline.IsZero() {
		h.timer.Stop()
	}
	h.deadline = t
	h.applyDeadline()
	if h.onSocket {
		h.setSocketDeadline(t)
	}
	return nil
}

// suspended is a deadline that never comes, and that no program sets.
var suspended = time.Unix(1<<40, 1)

// suspendDeadline takes the deadline away, and returns it.
func (h *half) suspendDeadline() (deadline time.Time) {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	deadline = h.deadline
	_ = h.replaceDeadline(suspended) // a closed half fails its calls anyway
	return deadline
}

// resumeDeadline puts it back, unless the program has set another.
func (h *half) resumeDeadline(deadline time.Time) {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if h.deadline.Equal(suspended) {
		_ = h.replaceDeadline(deadline)
	}
}

// isLongAgo reports whether t has passed on any clock. Programs interrupt a call with such a
// deadline, net/http's server once in each request, so it is worth sparing them a look at the clock.
func isLongAgo(t time.Time) bool { return !t.After(sock.LongAgo) }

// applyDeadline brings the flag and the timer in line with the deadline. Since
// it looks at the clock, a timer that fires for an older deadline is harmless.
func (h *half) applyDeadline() {
	if !h.deadline.IsZero() {
		var left time.Duration
		if !isLongAgo(h.deadline) {
			left = time.Until(h.deadline)
		}
		if left <= 0 {
			h.raise(expired)
			return
		}
		if h.timer == nil {
			h.timer = time.AfterFunc(left, h.timerFired)
		} else {
			h.timer.Reset(left)
		}
	}
	if h.has(expired) {
		h.lower(expired)
	}
}

// timeLeft returns the time until the deadline, if there is one.
func (h *half) timeLeft() (left time.Duration, ok bool) {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if h.deadline.IsZero() {
		return 0, false
	}
	return time.Until(h.deadline), true
}

// shortened limits a wait that TCP would not make to a quarter of that time.
func (h *half) shortened(wait time.Duration) time.Duration {
	if left, ok := h.timeLeft(); ok {
		return min(wait, left/4)
	}
	return wait
}

func (h *half) timerFired() {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if !h.has(closed) {
		h.applyDeadline()
	}
}

// setOnSocket says whether calls go to the lifeline from now on. While they do not,
// setting a deadline leaves the socket alone.
func (h *half) setOnSocket(on bool) {
	h.deadlineMu.Lock()
	defer h.deadlineMu.Unlock()
	if h.onSocket = on; on && h.has(closed) {
		h.setSocketDeadline(sock.LongAgo)
	} else if on {
		h.setSocketDeadline(h.deadline)
	}
}
