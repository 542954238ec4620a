package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// Polling keeps the rest of a process from the network for about breathEvery,
	// and breathCost longer for each goroutine that has to stand back.
	breathEvery = time.Millisecond
	breathCost  = 50 * time.Microsecond
)

// Go looks at the network only when a processor has nothing to run, or after
// 10 ms. Goroutines that poll are always runnable, so once they are as many as the
// processors they would starve every sleeping connection, plain TCP included.
// They therefore all stand back now and then, until the poller has run.
var breath struct {
	due  gate
	hold sync.RWMutex
	held atomic.Bool
}

func breathe(crowd int) {
	if breath.held.Load() {
		breath.hold.RLock()
		defer breath.hold.RUnlock()
		return
	}
	if !breath.due.pass(now(), breathEvery) || crowd < runtime.GOMAXPROCS(0) {
		return
	}
	breath.hold.Lock()
	defer breath.hold.Unlock()
	breath.held.Store(true)
	awaitPoller()
	breath.held.Store(false)
	breath.due.shutUntil(now() + breathEvery + time.Duration(crowd)*breathCost)
}
