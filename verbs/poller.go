package verbs

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

const (
	pollBatch = 32
	// A poller with a thread of its own yields only once in so many empty polls,
	// because for it a yield is a switch of threads.
	pinnedYieldStride = 256
)

// poller is a completion queue of a group, and the goroutine that hands its
// completions to endpoints. That goroutine also ends endpoints, so that the end
// follows all that was completed before it.
type poller struct {
	device       *groupDevice
	index        QueueIndex
	room, seated int // endpoints; under the device's lock
	queue        *CompletionQueue
	channel      *CompletionChannel // nil if the group polls
	broken       atomic.Bool

	// Only the goroutine uses these.
	batch  [pollBatch]Completion
	armed  bool
	stride uint // empty polls to a yield
	idle   uint // empty polls in a row

	called atomic.Bool   // there are chores
	bell   chan struct{} // the same, for a poller whose queue is broken

	mu        sync.Mutex
	endpoints map[QueuePairNumber]*Endpoint
	chores    []chore
}

// chore asks a poller to drain its queue and then finish an endpoint.
type chore struct {
	endpoint *Endpoint
	vacate   bool // the queue pair is gone, so its seat is free too
}

func newPoller(d *groupDevice, index QueueIndex, room int) *poller {
	return &poller{
		device: d, index: index, room: room, stride: 1,
		bell: make(chan struct{}, 1), endpoints: make(map[QueuePairNumber]*Endpoint),
	}
}

// start opens the queue from the poller's thread, so that its memory is near.
func (p *poller) start(entries, vector int, cpus []CPU) error {
	opened := make(chan error)
	go func() {
		defer p.close()
		err := p.open(entries, vector, cpus)
		if opened <- err; err == nil {
			p.run()
		}
	}()
	return <-opened
}

func (p *poller) open(entries, vector int, cpus []CPU) (err error) {
	if len(cpus) > 0 {
		runtime.LockOSThread() // for good: the thread ends with the goroutine
		p.stride = pinnedYieldStride
		if err := pinThread(cpus); err != nil {
			return fmt.Errorf("verbs: a poller on the processors %v; name one that this process may use: %w", cpus, err)
		}
	}
	context := p.device.context
	if !p.device.group.config.Polling {
		if p.channel, err = context.NewCompletionChannel(); err != nil {
			return err
		}
	}
	p.queue, err = context.NewCompletionQueue(CompletionQueueConfig{Entries: entries, Channel: p.channel, Vector: vector})
	return err
}

// close has nobody to report to, and fails only if the device is gone.
func (p *poller) close() {
	if p.queue != nil {
		_ = p.queue.Close()
	}
	if p.channel != nil {
		_ = p.channel.Close()
	}
}

func (p *poller) run() {
	for {
		switch {
		case p.called.Load():
			if p.doChores() {
				return
			}
		case p.broken.Load():
			<-p.bell
		case p.poll() == 0:
			p.rest()
		}
	}
}

// poll delivers one batch and returns its length.
func (p *poller) poll() int {
	n, err := p.queue.Poll(p.batch[:])
	if err != nil {
		p.fail(err)
	}
	for i := range n {
		p.idle = 0
		if e := p.endpoint(p.batch[i].QueuePair()); e != nil {
			e.deliver(&p.batch[i])
		}
	}
	return n
}

// rest follows an empty poll. After arming it returns for one more poll.
func (p *poller) rest() {
	var err error
	switch {
	case p.channel == nil:
		if p.idle++; p.idle%p.stride == 0 {
			runtime.Gosched()
		}
		if p.idle > tightPolls {
			yieldThread()
		}
	case !p.armed:
		p.armed, err = true, p.queue.Arm()
	default:
		_, err = p.channel.Next()
		p.armed = err != nil
	}
	if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
		p.fail(err)
	}
}

func (p *poller) ask(c chore) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.chores = append(p.chores, c)
	p.called.Store(true)
	if p.channel != nil {
		_ = p.channel.SetDeadline(time.Unix(1, 0))
	}
	select {
	case p.bell <- struct{}{}:
	default:
	}
}

// doChores reports whether the last endpoint has left.
func (p *poller) doChores() (last bool) {
	p.mu.Lock()
	chores := p.chores
	p.chores = nil
	p.called.Store(false)
	if p.channel != nil {
		_ = p.channel.SetDeadline(time.Time{})
	}
	p.mu.Unlock()

	// The bound keeps busy neighbours from holding the chores up.
	left := p.queue.Entries()
	for left > 0 && p.poll() == pollBatch {
		left -= pollBatch
	}
	for _, c := range chores {
		p.remove(c.endpoint)
		c.endpoint.finish()
		if c.vacate {
			last = p.device.vacate(p)
		}
	}
	return last
}

func (p *poller) add(e *Endpoint) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.endpoints[e.pair.Number()] = e
}

func (p *poller) remove(e *Endpoint) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if e.pair != nil && p.endpoints[e.pair.Number()] == e {
		delete(p.endpoints, e.pair.Number())
	}
}

// endpoint returns nil for one that has finished.
func (p *poller) endpoint(number QueuePairNumber) *Endpoint {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.endpoints[number]
}

// fail fails all the queue's endpoints, and keeps new ones away.
func (p *poller) fail(err error) {
	p.broken.Store(true)
	p.mu.Lock()
	endpoints := slices.Collect(maps.Values(p.endpoints))
	p.mu.Unlock()
	for _, e := range endpoints {
		e.fail(err)
	}
}
