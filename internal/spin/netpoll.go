package spin

import (
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

// Polling keeps the rest of a process from the network for this long at most.
const (
	// With one processor nothing else looks, and a look takes 1.5 µs.
	netpollAlone = 25 * time.Microsecond
	// With more, a look wakes a thread and moves goroutines to it. 64 echoes were no faster with 8 ms.
	netpollInCrowd = time.Millisecond
	// With fewer pollers than processors one is idle as a rule, and looks by itself. HTTP was as
	// fast with 0.5 ms and with 32.
	netpollBeside = 4 * time.Millisecond
	// netpollCost is added for each goroutine that has to make way, so that a large crowd loses no
	// greater share of its time. 64 echoes were as fast with none and with 32 µs.
	netpollCost = 4 * time.Microsecond
)

// Go looks at the network only when a processor has nothing to run, or after
// 10 ms. Goroutines that poll are always runnable, so they could starve every
// sleeping connection, plain TCP included. They therefore all yield to netpoll
// now and then: they wait until it has run.
var netpoll struct {
	due  gate
	hold sync.RWMutex
	held atomic.Bool
}

// yieldToNetpoll does that if it is time, and reports whether it was.
func yieldToNetpoll(at time.Duration) bool {
	if netpoll.held.Load() {
		netpoll.hold.RLock()
		defer netpoll.hold.RUnlock()
		return true
	}
	if !netpoll.due.pass(at, netpollBeside) {
		return false
	}
	netpoll.hold.Lock()
	defer netpoll.hold.Unlock()
	pause := netpollPause(int(crowd.Load()), runtime.GOMAXPROCS(0))
	netpoll.held.Store(true)
	awaitNetpoll()
	netpoll.held.Store(false)
	netpoll.due.shutUntil(now() + pause)
	return true
}

func netpollPause(crowd, processors int) time.Duration {
	pause := netpollBeside
	if processors == 1 {
		pause = netpollAlone
	} else if crowd >= processors {
		pause = netpollInCrowd
	}
	return pause + time.Duration(crowd)*netpollCost
}
