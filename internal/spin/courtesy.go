package spin

import (
	"runtime"
	"time"

	"github.com/go-rdma/rdma/internal/bubble"
)

// A busy TCP connection enters the kernel every few microseconds, where other threads get the
// core and other goroutines the processor. One on a ring may never wait, so it has to offer both.
const (
	// courtesyAfter bytes take about 50 µs to copy, and each call counts as callCost of them.
	courtesyAfter, callCost = 1 << 20, 4 << 10
	// A core that is not given back within peersWork has gone to a stranger for a time slice.
	// The next offer then waits for rudePause, lest the stranger get all of it.
	rudePause = 20 * time.Millisecond
)

var courtesies gate

// Worked is told of each copy to or from a ring, and now and then lets others run.
func (w *Waiter) Worked(bytes int) {
	if w.work += bytes + callCost; w.work >= courtesyAfter {
		w.work = 0
		courtesy()
	}
}

func courtesy() {
	if bubble.Inside() {
		return
	}
	if runtime.GOMAXPROCS(0) == 1 {
		runtime.Gosched()
		yieldToNetpoll(1)
		return
	}
	if at := now(); courtesies.pass(at, 0) {
		if yieldThread(); now()-at > peersWork {
			courtesies.shutUntil(at + rudePause)
		}
	}
}
