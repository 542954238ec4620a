package verbs

import (
	"encoding/binary"
	"maps"
	"slices"
	"sync"
	"syscall"
	"unsafe"

	"github.com/go-rdma/rdma/verbs/internal/abi"
)

// asyncFeed copies a device's asynchronous events to all who want them. The
// kernel gives each to one reader only, and streams, groups and the program
// itself may be using the same device.
type asyncFeed struct {
	mu          sync.Mutex
	reader      *asyncReader // nil without subscribers
	subscribers map[subscriber]struct{}
}

// subscriber hears from a feed, and may still do so shortly after it has left.
type subscriber interface {
	put(e AsyncEvent) bool
	// close says why no more events will come.
	close(err error)
}

func (f *asyncFeed) subscribe(c *Context, s subscriber) error {
	if !c.life.acquire() {
		return ErrClosed
	}
	defer c.life.done()
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.reader == nil {
		reader, err := newAsyncReader(c)
		if err != nil {
			return err
		}
		f.reader, f.subscribers = reader, make(map[subscriber]struct{})
		go f.run(reader)
	}
	if err := f.reader.err; err != nil {
		return err
	}
	f.subscribers[s] = struct{}{}
	return nil
}

func (f *asyncFeed) unsubscribe(s subscriber) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.subscribers, s)
	reader := f.reader
	if reader == nil || len(f.subscribers) > 0 {
		return nil
	}
	f.reader = nil
	return reader.events.close()
}

func (f *asyncFeed) run(r *asyncReader) {
	for more := true; more; {
		event, err := r.next()
		more = f.publish(r, event, err)
	}
}

// publish reports whether r is to be read again.
func (f *asyncFeed) publish(r *asyncReader, event AsyncEvent, err error) bool {
	f.mu.Lock()
	if f.reader != r {
		f.mu.Unlock()
		return false
	}
	r.err = err
	subscribers := slices.Collect(maps.Keys(f.subscribers))
	f.mu.Unlock() // a subscriber may leave when it hears
	for _, s := range subscribers {
		if err != nil {
			s.close(err)
		} else {
			s.put(event)
		}
	}
	return err == nil
}

// asyncReader takes events from the library and acknowledges them.
type asyncReader struct {
	life    lifetime
	context *Context
	events  eventFile
	err     error // why it cannot be read; under the feed's lock

	// Guarded by events.mu.
	native abi.AsyncEvent
	event  AsyncEvent
}

func newAsyncReader(c *Context) (*asyncReader, error) {
	if !c.life.acquire() {
		return nil, ErrClosed
	}
	r := &asyncReader{context: c}
	r.life.destroy = c.life.release
	if err := r.events.open(&r.life, at[abi.Context](c.native).Async_fd, &lib.getAsyncEvent, r.take); err != nil {
		c.life.done()
		return nil, err
	}
	return r, nil
}

func (r *asyncReader) next() (AsyncEvent, error) {
	r.events.mu.Lock()
	defer r.events.mu.Unlock()
	r.event = AsyncEvent{}
	err := r.events.wait()
	return r.event, err
}

func (r *asyncReader) take() syscall.Errno {
	if errno := lib.getAsyncEvent.try(r.context.native, uintptr(unsafe.Pointer(&r.native)), 0); errno != 0 {
		return errno
	}
	// Until the acknowledgement the object cannot be freed, nor its address reused.
	defer lib.ackAsyncEvent.call(uintptr(unsafe.Pointer(&r.native)), 0, 0)
	r.event.Type = AsyncEventType(r.native.Type)
	object, device := uintptr(binary.NativeEndian.Uint64(r.native.Element[:])), r.context.device
	switch r.native.Type {
	case abi.IBV_EVENT_CQ_ERR:
		registry.locked(func() { r.event.CompletionQueue = device.completionQueues[object] })
	case abi.IBV_EVENT_QP_FATAL, abi.IBV_EVENT_QP_REQ_ERR, abi.IBV_EVENT_QP_ACCESS_ERR,
		abi.IBV_EVENT_COMM_EST, abi.IBV_EVENT_SQ_DRAINED, abi.IBV_EVENT_PATH_MIG,
		abi.IBV_EVENT_PATH_MIG_ERR, abi.IBV_EVENT_QP_LAST_WQE_REACHED:
		registry.locked(func() { r.event.QueuePair = device.queuePairs[object] })
	case abi.IBV_EVENT_SRQ_ERR, abi.IBV_EVENT_SRQ_LIMIT_REACHED:
		registry.locked(func() { r.event.SharedReceives = device.sharedQueues[object] })
	case abi.IBV_EVENT_PORT_ACTIVE, abi.IBV_EVENT_PORT_ERR, abi.IBV_EVENT_GID_CHANGE:
		r.event.Port = uint8(binary.NativeEndian.Uint32(r.native.Element[:]))
	}
	return 0
}
