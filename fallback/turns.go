package fallback

import (
	"context"
	"fmt"
	"sync"

	"github.com/go-rdma/rdma/internal/reason"
)

// maxKnocks is how many dials ask one host for a queue pair at a time. Without a
// limit, a rush of dials shares the devices so evenly that all of them time out.
const maxKnocks = 16

// turns queues the dials to each host.
type turns struct {
	mu    sync.Mutex
	lines map[destination]*line
}

type line struct {
	slots chan struct{}
	dials int // that hold a slot or wait for one
}

// take waits for a turn, which the returned function ends.
func (t *turns) take(ctx context.Context, host destination) (done func(), why *reason.Error) {
	t.mu.Lock()
	l := t.lines[host]
	if l == nil {
		if t.lines == nil {
			t.lines = map[destination]*line{}
		}
		l = &line{slots: make(chan struct{}, maxKnocks)}
		t.lines[host] = l
	}
	l.dials++
	t.mu.Unlock()
	leave := func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		if l.dials--; l.dials == 0 {
			delete(t.lines, host)
		}
	}
	select {
	case l.slots <- struct{}{}:
		return func() { <-l.slots; leave() }, nil
	case <-ctx.Done():
		leave()
		return nil, reason.New(reason.Busy, fmt.Sprintf("other dials to %v took up all of RDMANET_SETUP_TIMEOUT", host.addr.Addr()))
	}
}
