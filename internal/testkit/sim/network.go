// Package sim is an RDMA fabric inside one process, for tests.
//
// It refuses what a card would refuse and records each case as a [Violation].
// It also takes the liberties that a card may take:
//
//   - Data that is not inline is read when it is delivered, some time after it
//     was posted, and a long write lands in parts.
//   - The peer's answer can overtake the completion of a send, and a disconnect
//     can overtake any completion.
//   - Destroy drops whatever was still unsent.
//   - Completions wait for Poll during Polling, and for a millisecond outside
//     both Polling and Waiting.
//
// A seed decides every choice, but Go's scheduler decides the order in which
// callers meet them, so a seed repeats a kind of schedule and not an exact one.
package sim

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"sync"
	"testing"
	"time"

	"github.com/go-rdma/rdma/internal/link/rc"
)

// Network joins devices. Its lock guards them and all that they make, and is
// never held while a handler runs.
type Network struct {
	config Config

	mu      sync.Mutex
	changed sync.Cond // a handler has returned, or something that Close waits for has ended
	random  *rand.Rand
	clock   clock

	listeners map[*listener]struct{}
	pairs     map[*queuePair]struct{} // not yet destroyed
	regions   map[rc.LocalKey]*region
	brackets  int // of Polling and Waiting, still open
	devices   int
	lastKey   rc.LocalKey
	lastPort  uint16

	muted      map[netip.Addr]bool
	pathMTU    int
	violations []Violation
}

// New returns an empty network. End with Close.
func New(c Config) *Network {
	n := &Network{
		config:    c,
		random:    rand.New(rand.NewPCG(c.Seed, 1)),
		listeners: map[*listener]struct{}{},
		pairs:     map[*queuePair]struct{}{},
		regions:   map[rc.LocalKey]*region{},
		muted:     map[netip.Addr]bool{},
		pathMTU:   c.MTU,
	}
	n.changed.L = &n.mu
	return n
}

// Start returns a network that is closed when the test ends, and fails the test
// if Close reports anything.
func Start(t testing.TB, c Config) *Network {
	t.Helper()
	n := New(c)
	t.Cleanup(func() {
		if err := n.Close(); err != nil {
			t.Errorf("the simulated fabric %+v:\n%v", c, err)
		}
	})
	return n
}

// closePatience covers connections, which let go of their queue pairs after
// their own Close has returned.
const closePatience = 20 * time.Second

// Close waits until the network's users have let go of everything. It returns
// the violations that were not taken, with a Leak for what is still held.
func (n *Network) Close() error { return n.closeWithin(closePatience) }

func (n *Network) closeWithin(patience time.Duration) error {
	n.mu.Lock()
	defer n.mu.Unlock()
	expired := false
	timer := time.AfterFunc(patience, func() {
		n.mu.Lock()
		defer n.mu.Unlock()
		expired = true
		n.changed.Broadcast()
	})
	defer timer.Stop()
	held := func() bool { return len(n.pairs)+len(n.listeners)+n.brackets > 0 }
	for (held() || n.clock.running) && !expired {
		n.changed.Wait()
	}
	if held() {
		n.violations = append(n.violations, Violation{Leak, fmt.Sprintf(
			"%d queue pairs, %d listeners and %d stretches of Polling or Waiting are left",
			len(n.pairs), len(n.listeners), n.brackets)})
	}
	var errs []error
	for _, v := range n.violations {
		errs = append(errs, v)
	}
	return errors.Join(errs...)
}

// oneIn is true once in so many calls.
func (n *Network) oneIn(calls int) bool { return n.random.IntN(calls) == 0 }

// unlocked runs f without the lock.
func (n *Network) unlocked(f func()) {
	n.mu.Unlock()
	defer n.mu.Lock()
	f()
}
