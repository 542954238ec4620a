package provider

import (
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// devices are shared by all providers, because a process gets each of a
// device's asynchronous events only once.
var devices = struct {
	sync.Mutex
	open map[*verbs.Context]*device
}{open: make(map[*verbs.Context]*device)}

// device holds what the queue pairs on one device share.
type device struct {
	context *verbs.Context
	limits  verbs.DeviceLimits
	events  *verbs.AsyncChannel
	holds   int // under the lock of devices

	mu     sync.Mutex
	queues []*queue
	opened int // queues so far, to spread them over the interrupts
	pairs  map[*verbs.QueuePair]*queuePair
}

// holdDevice keeps a device open until release. The caller has an ID on it.
func holdDevice(context *verbs.Context) (*device, error) {
	devices.Lock()
	defer devices.Unlock()
	d := devices.open[context]
	if d == nil {
		limits, err := context.Limits()
		if err != nil {
			return nil, explain("querying "+context.Name(), err, reason.SetupFailed)
		}
		events, err := context.NewAsyncChannel()
		if err != nil {
			return nil, explain("watching "+context.Name(), err, reason.SetupFailed)
		}
		d = &device{context: context, limits: limits, events: events, pairs: make(map[*verbs.QueuePair]*queuePair)}
		devices.open[context] = d
		go d.readEvents()
	}
	d.holds++
	return d, nil
}

func (d *device) release() {
	devices.Lock()
	defer devices.Unlock()
	if d.holds--; d.holds == 0 {
		delete(devices.open, d.context)
		_ = d.events.Close()
	}
}

// reserve returns a completion queue of p's with room for entries more.
func (d *device) reserve(p *Provider, entries int) (*queue, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	i := slices.IndexFunc(d.queues, func(q *queue) bool {
		return q.provider == p && q.reserved+entries <= q.native.Entries() && !q.broken.Load()
	})
	if i < 0 {
		q, err := openQueue(p, d.context, entries, len(d.queues), d.opened%d.context.CompletionVectors())
		if err != nil {
			return nil, err
		}
		i, d.queues = len(d.queues), append(d.queues, q)
		d.opened++
	}
	d.queues[i].reserved += entries
	return d.queues[i], nil
}

// giveBack undoes reserve, and closes a queue that nobody needs any more.
func (d *device) giveBack(q *queue, entries int) {
	d.mu.Lock()
	q.reserved -= entries
	unused := q.reserved == 0
	if unused {
		d.queues = slices.DeleteFunc(d.queues, func(other *queue) bool { return other == q })
	}
	d.mu.Unlock()
	if unused {
		q.close()
	}
}

func (d *device) watch(qp *queuePair) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.pairs[qp.native] = qp
}

func (d *device) unwatch(qp *queuePair) {
	d.mu.Lock()
	defer d.mu.Unlock()
	delete(d.pairs, qp.native)
}

func (d *device) readEvents() {
	for {
		e, err := d.events.Next()
		if errors.Is(err, verbs.ErrClosed) {
			return
		}
		if err != nil {
			d.failAll(reason.Wrap(reason.PathFailed, "watching "+d.context.Name(), err))
			return
		}
		d.handle(e)
	}
}

// handle ignores ports that go down. An idle connection outlives a flap, and a
// busy one finds out from its own sends.
func (d *device) handle(e verbs.AsyncEvent) {
	d.mu.Lock()
	qp := d.pairs[e.QueuePair]
	var q *queue
	if i := slices.IndexFunc(d.queues, func(q *queue) bool { return q.native == e.CompletionQueue }); i >= 0 {
		q = d.queues[i]
	}
	d.mu.Unlock()

	why := reason.New(reason.PathFailed, d.context.Name()+" reported: "+e.Type.String())
	switch e.Type {
	case verbs.AsyncDeviceFatal:
		d.failAll(why)
	case verbs.AsyncCompletionQueueError:
		if q != nil {
			q.fail(why)
		}
	case verbs.AsyncQueuePairFatal, verbs.AsyncInvalidRequest, verbs.AsyncAccessError:
		if qp != nil {
			qp.fail(why)
		}
	case verbs.AsyncFirstPacket:
		if qp != nil {
			_ = qp.id.NotifyEstablished() // fails if the confirmation has come after all
		}
	}
}

func (d *device) failAll(err error) {
	d.mu.Lock()
	pairs := slices.Collect(maps.Values(d.pairs))
	d.mu.Unlock()
	for _, qp := range pairs {
		qp.fail(err)
	}
}
