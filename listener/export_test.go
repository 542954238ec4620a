package listener

// SetLimits replaces limits that would take more descriptors than a test has.
func (l *Listener) SetLimits(setups, queued int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.maxSetups, l.maxQueued = setups, queued
}

// Load returns what the limits apply to.
func (l *Listener) Load() (setups, queued int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.setups, len(l.queue)
}
