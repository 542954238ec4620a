package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// breathEvery bounds how long polling keeps the rest of a process from the network.
const breathEvery = time.Millisecond

// Go looks at the network only when a processor has nothing to run, or after
// 10 ms. Goroutines that poll are always runnable, so once they are as many as the
// processors they would starve every sleeping connection, plain TCP included.
// They therefore all stand back now and then, until the poller has run.
var breath struct {
	next atomic.Int64 // a time.Duration since epoch
	hold sync.RWMutex
	held atomic.Bool
}

func breathe(at time.Duration, crowd int) {
	if breath.held.Load() {
		breath.hold.RLock()
		defer breath.hold.RUnlock()
		return
	}
	next := breath.next.Load()
	if int64(at) < next || !breath.next.CompareAndSwap(next, int64(at+breathEvery)) || crowd < runtime.GOMAXPROCS(0) {
		return
	}
	breath.hold.Lock()
	defer breath.hold.Unlock()
	breath.held.Store(true)
	awaitPoller()
	breath.held.Store(false)
	breath.next.Store(int64(now() + breathEvery))
}
