package verbs

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/go-rdma/rdma/verbs/internal/abi"
)

// registry mirrors the process-wide set of device contexts in librdmacm.
//
// The library opens a context when the first ID is bound to a device, and keeps
// it after the last. It closes the context of a removed device only once it has
// seen another device in its place. Soft-RoCE, for its part, does not finish a
// removal while a context is open. The registry breaks that circle by revoking
// the context's descriptors when nothing uses them any more.
var registry = contextRegistry{open: make(map[uintptr]*openDevice)}

// sweepInterval is how often a device without IDs is checked for removal.
const sweepInterval = time.Second

type contextRegistry struct {
	// library is held for reading during the calls in which librdmacm may
	// close a context. Nobody waits to write, so readers may nest.
	library sync.RWMutex

	mu       sync.Mutex
	open     map[uintptr]*openDevice // by native context
	sweeping bool                    // a sweep is scheduled
}

// inode tells one open file from another.
type inode struct{ device, number uint64 }

// openDevice is a native context. The registry's lock guards it.
type openDevice struct {
	commandFD, asyncFD int32
	node               inode  // of commandFD
	sysfsPath          string // exists as long as the device does

	current  *Context // the one that has IDs, if any
	contexts int      // not yet destroyed
	removed  bool

	// The objects that asynchronous events can name, by native address.
	queuePairs       map[uintptr]*QueuePair
	completionQueues map[uintptr]*CompletionQueue
	sharedQueues     map[uintptr]*SharedReceiveQueue
}

// attach returns the Context of an ID that has just been bound to a device.
func (r *contextRegistry) attach(native uintptr) *Context {
	r.mu.Lock()
	defer r.mu.Unlock()
	d := r.open[native]
	if d == nil || d.contexts == 0 {
		context := at[abi.Context](native)
		d = &openDevice{
			commandFD:        context.Cmd_fd,
			asyncFD:          context.Async_fd,
			node:             identify(context.Cmd_fd),
			sysfsPath:        goString(at[abi.Device](context.Device).Dev_path[:]),
			queuePairs:       make(map[uintptr]*QueuePair),
			completionQueues: make(map[uintptr]*CompletionQueue),
			sharedQueues:     make(map[uintptr]*SharedReceiveQueue),
		}
		r.open[native] = d
	}
	if d.current == nil {
		d.current = newContext(native, d)
		d.contexts++
	}
	d.current.ids++
	return d.current
}

// detach destroys an ID that is bound to c. Only IDs keep a native context
// alive, so the last of them lasts until all that was made from c is closed.
func (r *contextRegistry) detach(c *Context, destroyID func() error) error {
	r.mu.Lock()
	c.ids--
	last := c.ids == 0
	if last {
		c.device.current = nil
	}
	r.mu.Unlock()
	if !last {
		return destroyID()
	}
	c.life.destroy = func() error {
		r.retire(c)
		return destroyID()
	}
	return c.life.close()
}

// retire forgets a Context whose last ID is about to be destroyed.
func (r *contextRegistry) retire(c *Context) {
	r.mu.Lock()
	defer r.mu.Unlock()
	d := c.device
	d.contexts--
	switch {
	case d.contexts > 0:
	case d.removed:
		revoke(d.commandFD, d.asyncFD)
		delete(r.open, c.native)
	default:
		r.watchIdle()
	}
}

func (r *contextRegistry) markRemoved(c *Context) {
	r.mu.Lock()
	defer r.mu.Unlock()
	c.device.removed = true
}

// watchIdle schedules a sweep. The caller holds r.mu.
func (r *contextRegistry) watchIdle() {
	if !r.sweeping {
		r.sweeping = true
		time.AfterFunc(sweepInterval, r.sweep)
	}
}

// sweep lets go of devices that were removed while no ID was there to hear of
// it. It touches only descriptors that librdmacm has not closed and cannot be
// closing.
func (r *contextRegistry) sweep() {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.sweeping = false
	for native, d := range r.open {
		switch {
		case d.contexts > 0:
		case !d.gone() || !r.library.TryLock():
			r.watchIdle()
		default:
			if identify(d.commandFD) == d.node {
				revoke(d.commandFD, d.asyncFD)
			}
			r.library.Unlock()
			delete(r.open, native)
		}
	}
}

// gone is false where sysfs cannot be seen.
func (d *openDevice) gone() bool {
	if _, err := os.Stat(d.sysfsPath); !errors.Is(err, fs.ErrNotExist) {
		return false
	}
	_, err := os.Stat(filepath.Dir(d.sysfsPath))
	return err == nil && filepath.IsAbs(d.sysfsPath)
}

// locked runs f, which touches an openDevice, under the registry's lock.
func (r *contextRegistry) locked(f func()) {
	r.mu.Lock()
	defer r.mu.Unlock()
	f()
}
