package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Polling keeps the rest of a process from the network for about netpollEvery,
	// and netpollCost longer for each goroutine that has to yield. Five times as long gave
	// 64 echoes no more speed, and a plain socket beside them 3.8 ms for a round trip, not 1.5.
	netpollEvery = 200 * time.Microsecond
	netpollCost  = 10 * time.Microsecond
)

// Go looks at the network only when a processor has nothing to run, or after
// 10 ms. Goroutines that poll are always runnable, so once they are as many as the
// processors they would starve every sleeping connection, plain TCP included.
// They therefore all yield to netpoll now and then: they wait until it has run.
var netpoll struct {
	due  gate
	hold sync.RWMutex
	held atomic.Bool
}

func yieldToNetpoll(crowd int) {
	if netpoll.held.Load() {
		netpoll.hold.RLock()
		defer netpoll.hold.RUnlock()
		return
	}
	if !netpoll.due.pass(now(), netpollEvery) || crowd < runtime.GOMAXPROCS(0) {
		return
	}
	netpoll.hold.Lock()
	defer netpoll.hold.Unlock()
	netpoll.held.Store(true)
	awaitNetpoll()
	netpoll.held.Store(false)
	netpoll.due.shutUntil(now() + netpollEvery + time.Duration(crowd)*netpollCost)
}
