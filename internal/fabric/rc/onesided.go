package rc

import (
	"os"
	"sync"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/settings"
)

// OneSidedSlots is how many one-sided requests may be in flight. They are taken
// from the ring's part of the send queue.
const OneSidedSlots = 32

// oneSidedID marks their completions. The ring's ids are smaller.
const oneSidedID SendID = 1 << 16

// OneSidedHandler hears of one-sided requests. It is called without the link's
// lock, and may post.
type OneSidedHandler interface {
	// Completed reports that the oldest n requests have succeeded.
	Completed(n int)
	// Stopped reports, once, that the device has let go of all memory. The
	// requests that are left may or may not have taken effect.
	Stopped()
}

// OneSided posts reads, writes and atomics on a link's queue pair, beside the
// ring. They share its protection domain and its watchdog.
type OneSided struct {
	link     *link
	handler  OneSidedHandler
	inFlight int // under the link's lock

	mu     sync.Mutex
	pinned map[Keys]settings.Size // nil once the link has stopped
}

// OneSidedOf returns nil unless l is a working link of this package with room in
// its send queue. It is called once, before anything is written to l.
func OneSidedOf(l fabric.Link, h OneSidedHandler) *OneSided {
	own, ok := l.(*link)
	if !ok {
		return nil
	}
	own.mu.Lock()
	defer own.mu.Unlock()
	if own.err != nil || !own.flow.CedeSends(OneSidedSlots) {
		return nil
	}
	own.oneSided = &OneSided{link: own, handler: h, pinned: map[Keys]settings.Size{}}
	return own.oneSided
}

// Limits returns what the device can do.
func (o *OneSided) Limits() Limits { return o.link.limits }

// Register pins mem, within the budget, until Deregister or the link's end.
func (o *OneSided) Register(mem []byte, access Access) (Keys, error) {
	page := os.Getpagesize()
	size := settings.Size((len(mem) + page - 1) / page * page)
	o.mu.Lock()
	defer o.mu.Unlock()
	if o.pinned == nil {
		return Keys{}, errStopped
	}
	if err := o.link.budget.Take(size); err != nil {
		return Keys{}, err
	}
	keys, err := o.link.qp.Register(mem, access)
	if err != nil {
		o.link.budget.Return(size)
		return Keys{}, err
	}
	o.pinned[keys] = size
	return keys, nil
}

// Deregister ends a registration.
func (o *OneSided) Deregister(keys Keys) {
	o.mu.Lock()
	defer o.mu.Unlock()
	if size, ok := o.pinned[keys]; ok {
		o.link.qp.Deregister(keys)
		o.link.budget.Return(size)
		delete(o.pinned, keys)
	}
}

// Post posts requests. If they cannot be, Stopped follows.
func (o *OneSided) Post(sends []Send) {
	for i := range sends {
		sends[i].ID, sends[i].Signal = oneSidedID, true
	}
	l := o.link
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.err != nil {
		return
	}
	if err := l.qp.PostSends(sends); err != nil {
		l.failLocked(err, 0)
		return
	}
	o.inFlight += len(sends)
	l.startWatchdog()
}

// Poll looks for completions. The caller holds no lock that the handler takes.
func (o *OneSided) Poll() { o.link.qp.Poll() }

func (o *OneSided) stopped() {
	o.mu.Lock()
	for _, size := range o.pinned {
		o.link.budget.Return(size)
	}
	o.pinned = nil
	o.mu.Unlock()
	o.handler.Stopped()
}
