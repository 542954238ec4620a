package verbs

import (
	"encoding/binary"
	"strconv"
	"syscall"
	"unsafe"

	"github.com/go-rdma/rdma/verbs/internal/abi"
)

// AsyncEventType is a kind of asynchronous event. Devices also report kinds
// without a name here.
type AsyncEventType uint32

// The asynchronous events.
const (
	AsyncCompletionQueueError AsyncEventType = abi.IBV_EVENT_CQ_ERR
	AsyncQueuePairFatal       AsyncEventType = abi.IBV_EVENT_QP_FATAL
	AsyncInvalidRequest       AsyncEventType = abi.IBV_EVENT_QP_REQ_ERR
	AsyncAccessError          AsyncEventType = abi.IBV_EVENT_QP_ACCESS_ERR
	AsyncFirstPacket          AsyncEventType = abi.IBV_EVENT_COMM_EST // see [ID.NotifyEstablished]
	AsyncDeviceFatal          AsyncEventType = abi.IBV_EVENT_DEVICE_FATAL
	AsyncPortActive           AsyncEventType = abi.IBV_EVENT_PORT_ACTIVE
	AsyncPortError            AsyncEventType = abi.IBV_EVENT_PORT_ERR
)

var asyncEventNames = map[AsyncEventType]string{
	AsyncCompletionQueueError: "completion queue error",
	AsyncQueuePairFatal:       "fatal queue pair error",
	AsyncInvalidRequest:       "invalid request from the peer",
	AsyncAccessError:          "access violation by the peer",
	AsyncFirstPacket:          "first packet",
	AsyncDeviceFatal:          "fatal device error",
	AsyncPortActive:           "port active",
	AsyncPortError:            "port down",
}

func (t AsyncEventType) String() string {
	if name, ok := asyncEventNames[t]; ok {
		return name
	}
	return "asynchronous event " + strconv.Itoa(int(t))
}

// AsyncEvent is something that a device reports apart from completions. The
// field for the object that it concerns is set, unless that has been closed.
type AsyncEvent struct {
	Type            AsyncEventType
	QueuePair       *QueuePair
	CompletionQueue *CompletionQueue
	Port            uint8
}

// AsyncChannel reads the asynchronous events of a device. If a process has
// several for one device, each event goes to just one of them.
type AsyncChannel struct {
	life    lifetime
	context *Context
	events  eventFile

	// Guarded by events.mu.
	native abi.AsyncEvent
	event  AsyncEvent
}

// NewAsyncChannel starts to read the asynchronous events of the device.
func (c *Context) NewAsyncChannel() (*AsyncChannel, error) {
	if !c.life.acquire() {
		return nil, ErrClosed
	}
	ch := &AsyncChannel{context: c}
	ch.life.destroy = c.life.release
	if err := ch.events.open(&ch.life, at[abi.Context](c.native).Async_fd, &lib.getAsyncEvent, ch.take); err != nil {
		c.life.done()
		return nil, err
	}
	return ch, nil
}

// Next waits for an event.
func (ch *AsyncChannel) Next() (AsyncEvent, error) {
	ch.events.mu.Lock()
	defer ch.events.mu.Unlock()
	ch.event = AsyncEvent{}
	err := ch.events.wait()
	return ch.event, err
}

func (ch *AsyncChannel) take() syscall.Errno {
	if errno := lib.getAsyncEvent.try(ch.context.native, uintptr(unsafe.Pointer(&ch.native)), 0); errno != 0 {
		return errno
	}
	// Until the acknowledgement the object cannot be freed, nor its address reused.
	defer lib.ackAsyncEvent.call(uintptr(unsafe.Pointer(&ch.native)), 0, 0)
	ch.event.Type = AsyncEventType(ch.native.Type)
	object, device := uintptr(binary.NativeEndian.Uint64(ch.native.Element[:])), ch.context.device
	switch ch.native.Type {
	case abi.IBV_EVENT_CQ_ERR:
		registry.locked(func() { ch.event.CompletionQueue = device.completionQueues[object] })
	case abi.IBV_EVENT_QP_FATAL, abi.IBV_EVENT_QP_REQ_ERR, abi.IBV_EVENT_QP_ACCESS_ERR,
		abi.IBV_EVENT_COMM_EST, abi.IBV_EVENT_SQ_DRAINED, abi.IBV_EVENT_PATH_MIG,
		abi.IBV_EVENT_PATH_MIG_ERR, abi.IBV_EVENT_QP_LAST_WQE_REACHED:
		registry.locked(func() { ch.event.QueuePair = device.queuePairs[object] })
	case abi.IBV_EVENT_PORT_ACTIVE, abi.IBV_EVENT_PORT_ERR:
		ch.event.Port = uint8(binary.NativeEndian.Uint32(ch.native.Element[:]))
	}
	return 0
}

// Close stops reading and wakes Next.
func (ch *AsyncChannel) Close() error { return ch.events.close() }
