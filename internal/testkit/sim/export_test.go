package sim

import "time"

// CloseWithin is Close with a patience of its own.
func (n *Network) CloseWithin(patience time.Duration) error { return n.closeWithin(patience) }

// Settle waits until all has happened that will, short of a timeout or of a
// Config.Laziness that has been set.
func (n *Network) Settle() {
	for !n.settled() {
		time.Sleep(50 * time.Microsecond)
	}
}

func (n *Network) settled() bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	for q := range n.pairs {
		if q.reaping || q.lazy != nil && n.config.Laziness == 0 {
			return false
		}
	}
	return !n.clock.running
}
