package verbs

import (
	"fmt"
	"net/netip"
	"sync/atomic"
	"syscall"
)

// Placement chooses where an endpoint's work is done, once its device is known.
// Calls may overlap. An error fails that connection.
type Placement func(device *Context, remote netip.AddrPort) (Place, error)

// Place is a completion queue with its poller, and a source of memory. The zero
// value is a queue for one endpoint, with nothing pinned.
type Place struct {
	// Queue names the completion queue, among those of the group on the device.
	// The endpoint that opens a queue decides its Room and CPUs.
	Queue QueueIndex
	// Room is how many endpoints the queue has room for; zero means one. When
	// it is full, the group opens another of the same name. A device may allow
	// less.
	Room int
	// CPUs, if any, are where the queue's poller runs, on a thread of its own.
	CPUs []CPU
	// Nodes, if any, are where [Endpoint.Allocate] takes memory from.
	Nodes []NUMANode
}

// QueueIndex is a placement's name for a completion queue.
type QueueIndex uint

// sharedRoom is how many endpoints share a queue under [SharedQueues].
const sharedRoom = 64

// SharedQueues deals endpoints out in turn to n completion queues on each
// device. Each has room for 64.
func SharedQueues(n int) Placement {
	var turn atomic.Uint64
	return func(*Context, netip.AddrPort) (Place, error) {
		if n < 1 {
			return Place{}, fmt.Errorf("verbs: a placement on %d queues; want at least 1: %w", n, syscall.EINVAL)
		}
		return Place{Queue: QueueIndex((turn.Add(1) - 1) % uint64(n)), Room: sharedRoom}, nil
	}
}

// NearDevice pins pollers and memory to the NUMA node of the device, and leaves
// the choice of queue to base, which may be nil as in [GroupConfig]. It pins
// nothing for a device without a node.
func NearDevice(base Placement) Placement {
	return func(device *Context, remote netip.AddrPort) (Place, error) {
		place, err := base.place(device, remote)
		node, ok := device.NUMANode()
		if err != nil || !ok {
			return place, err
		}
		place.Nodes = []NUMANode{node}
		if place.CPUs, err = node.cpus(); err != nil {
			return Place{}, fmt.Errorf("verbs: finding the processors near %s, which needs sysfs: %w", device.Name(), err)
		}
		return place, nil
	}
}

func (p Placement) place(device *Context, remote netip.AddrPort) (Place, error) {
	if p == nil {
		return Place{}, nil
	}
	return p(device, remote)
}
