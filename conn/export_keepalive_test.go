package conn

// BusyChecks is for how many checks a byte makes its stream busy.
const BusyChecks = busyChecks

// CheckByHand takes the stream from the timer, and returns what that would have called.
func (c *Conn) CheckByHand() func() {
	linkedStreams.remove(c.s)
	return c.s.checkKeepAlive
}

// WriterIsParked reports whether a Write sleeps on its link.
func (c *Conn) WriterIsParked() bool { return c.s.wr.parked.Load() }

// KeepAliveTimerIsSet reports whether any stream is being checked.
func KeepAliveTimerIsSet() bool {
	linkedStreams.mu.Lock()
	defer linkedStreams.mu.Unlock()
	return linkedStreams.timer != nil
}
