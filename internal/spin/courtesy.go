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
	// An offer of the core takes about 1 µs, so a process makes one in corePause at most.
	corePause = 100 * time.Microsecond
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
	switch at := now(); {
	case bubble.Inside():
	case runtime.GOMAXPROCS(0) == 1:
		runtime.Gosched()
		yieldToNetpoll(1)
	case courtesies.pass(at, corePause):
		if yieldThread(); now()-at > peersWork {
			courtesies.shutUntil(at + rudePause)
		}
	}
}
