package verbs

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
	"syscall"
	"unsafe"

	"github.com/go-rdma/rdma/verbs/internal/abi"
)

// RequestID is the caller's name for a work request. It comes back in the completion.
type RequestID uint64

// Op is a kind of request on a send queue.
type Op uint32

// The operations.
const (
	OpWrite          Op = abi.IBV_WR_RDMA_WRITE          // into the peer's memory, unannounced
	OpWriteImmediate Op = abi.IBV_WR_RDMA_WRITE_WITH_IMM // the same, and uses up a receive to announce it
	OpSend           Op = abi.IBV_WR_SEND                // into the buffer of the peer's oldest receive
	OpRead           Op = abi.IBV_WR_RDMA_READ           // from the peer's memory into Data

	// The atomic operations work on 8 bytes of the peer's that are aligned to 8.
	// They leave the old value in the 8 bytes of Data, in host byte order.

	OpFetchAdd    Op = abi.IBV_WR_ATOMIC_FETCH_AND_ADD // adds Operand
	OpCompareSwap Op = abi.IBV_WR_ATOMIC_CMP_AND_SWP   // stores Operand if the value is Compare
)

// SendFlags is a set of options for one request.
type SendFlags uint32

// The options.
const (
	// SendSignaled asks for a completion. A request keeps its place in the
	// queue until its own completion, or a later one, has been polled.
	SendSignaled SendFlags = abi.IBV_SEND_SIGNALED
	// SendInline copies the data while posting. See [Capacity].
	SendInline SendFlags = abi.IBV_SEND_INLINE
	// SendFence holds the request back until the reads and atomic operations
	// before it are complete. Without it a write can overtake them.
	SendFence SendFlags = abi.IBV_SEND_FENCE
)

// SendRequest is a request for a send queue.
type SendRequest struct {
	ID         RequestID
	Op         Op
	Flags      SendFlags
	Data       []byte // inside the memory region of Key, or with SendInline anywhere; may be empty
	Key        LocalKey
	RemoteAddr RemoteAddr // not for OpSend
	RemoteKey  RemoteKey  // not for OpSend
	Immediate  uint32     // in host byte order
	Operand    uint64     // the addend, or the new value
	Compare    uint64     // OpCompareSwap only
}

// ReceiveRequest is a request for a receive queue.
type ReceiveRequest struct {
	ID   RequestID
	Data []byte // inside the memory region of Key; may be empty
	Key  LocalKey
}

// entry is a native work request with its one scatter-gather element.
type entry[R abi.SendWR | abi.RecvWR] struct {
	request R
	buffer  abi.SGE
}

// setBuffer returns the number of elements that entry i uses. An empty message
// has none, because some cards read a length of zero as 2 GiB.
func (l *list[R]) setBuffer(i int, data []byte, key LocalKey) int32 {
	if len(data) == 0 {
		l.buffers[i] = nil
		return 0
	}
	l.buffers[i] = &data[0]
	l.entries[i].buffer = abi.SGE{
		Addr:   uint64(uintptr(unsafe.Pointer(&data[0]))),
		Length: uint32(min(uint64(len(data)), math.MaxUint32)), // too long for any device, rather than cut short
		Lkey:   uint32(key),
	}
	return 1
}

// list is a chain of work requests in C memory.
type list[R abi.SendWR | abi.RecvWR] struct {
	entries []entry[R] // nil once closed
	refused uintptr    // where a failed post stopped
	// An entry has only its buffer's address, which Go does not see. These keep
	// the buffers alive, and off stacks, which move.
	buffers []*byte
}

func (l *list[R]) allocate(length int) error {
	if length < 1 || !fitsInt32(length) {
		return fmt.Errorf("verbs: a list of %d requests; want at least 1: %w", length, syscall.EINVAL)
	}
	if err := load(); err != nil {
		return err
	}
	memory, err := lib.calloc.create(uintptr(length), unsafe.Sizeof(entry[R]{}))
	if err != nil {
		return err
	}
	l.entries, l.buffers = unsafe.Slice(at[entry[R]](memory), length), make([]*byte, length)
	return nil
}

// address returns zero past the last entry.
func (l *list[R]) address(i int) uintptr {
	if i == len(l.entries) {
		return 0
	}
	return uintptr(unsafe.Pointer(&l.entries[i]))
}

func (l *list[R]) check(n int) error {
	switch {
	case l.entries == nil:
		return ErrClosed
	case n < 0 || n > len(l.entries):
		return fmt.Errorf("verbs: posting %d requests from a list of %d: %w", n, len(l.entries), syscall.EINVAL)
	}
	return nil
}

// post posts the first n entries. The link of the last of them is next.
func (l *list[R]) post(f function, life *lifetime, queue uintptr, n int, next *uintptr) (int, error) {
	if !life.acquire() {
		return 0, ErrClosed
	}
	first := l.address(0)
	*next, l.refused = 0, first
	err := f.direct(queue, first, uintptr(unsafe.Pointer(&l.refused)))
	*next = l.address(n)
	life.done()
	if err == nil {
		return n, nil
	}
	if posted := (l.refused - first) / unsafe.Sizeof(entry[R]{}); posted < uintptr(n) {
		return int(posted), explainRefusal(err)
	}
	return 0, explainRefusal(err)
}

func explainRefusal(err error) error {
	switch {
	case errors.Is(err, syscall.ENOMEM):
		return fmt.Errorf("verbs: the queue is full, or inline data too long; wait for completions or raise the capacity: %w", err)
	case errors.Is(err, syscall.EINVAL):
		return fmt.Errorf("verbs: a send needs a connection, inline data must fit the capacity, and an atomic operation takes 8 aligned bytes: %w", err)
	}
	return err
}

func (l *list[R]) free() {
	if l.entries != nil {
		lib.free.call(l.address(0), 0, 0)
		l.entries, l.buffers = nil, nil
	}
}

// SendList is a prepared list of requests for send queues, outside the Go
// heap. It can be changed and posted again as soon as a post has returned.
// It keeps a request's Data alive until that is replaced or the list is closed.
// It is not safe for concurrent use.
type SendList struct{ list list[abi.SendWR] }

// NewSendList makes a list with room for length requests.
func NewSendList(length int) (*SendList, error) {
	l := new(SendList)
	if err := l.list.allocate(length); err != nil {
		return nil, err
	}
	for i := range l.list.entries {
		e := &l.list.entries[i]
		e.request.Next, e.request.Sg_list = l.list.address(i+1), uintptr(unsafe.Pointer(&e.buffer))
	}
	return l, nil
}

// Len returns the room in the list, which is zero after Close.
func (l *SendList) Len() int { return len(l.list.entries) }

// Set replaces request i. Like a slice, it panics unless i is below Len.
func (l *SendList) Set(i int, r SendRequest) {
	e := &l.list.entries[i]
	e.request.Wr_id = uint64(r.ID)
	e.request.Opcode = uint32(r.Op)
	e.request.Send_flags = uint32(r.Flags)
	e.request.Num_sge = l.list.setBuffer(i, r.Data, r.Key)
	e.request.Imm_data = bits.ReverseBytes32(r.Immediate)
	remote, addr, key := unsafe.Pointer(&e.request.Wr), uint64(r.RemoteAddr), uint32(r.RemoteKey)
	switch r.Op {
	case OpFetchAdd:
		*(*abi.RemoteWord)(remote) = abi.RemoteWord{Remote_addr: addr, Rkey: key, Compare_add: r.Operand}
	case OpCompareSwap:
		*(*abi.RemoteWord)(remote) = abi.RemoteWord{Remote_addr: addr, Rkey: key, Compare_add: r.Compare, Swap: r.Operand}
	default:
		*(*abi.RemoteBuffer)(remote) = abi.RemoteBuffer{Addr: addr, Rkey: key}
	}
}

// SetData changes the local buffer of request i, and so its offset and length.
func (l *SendList) SetData(i int, data []byte, key LocalKey) {
	e := &l.list.entries[i]
	e.request.Num_sge = l.list.setBuffer(i, data, key)
}

// SetRemote changes where in the peer's memory request i works.
func (l *SendList) SetRemote(i int, addr RemoteAddr, key RemoteKey) {
	r := &l.list.entries[i].request
	if op := Op(r.Opcode); op == OpFetchAdd || op == OpCompareSwap {
		word := (*abi.RemoteWord)(unsafe.Pointer(&r.Wr))
		word.Remote_addr, word.Rkey = uint64(addr), uint32(key)
		return
	}
	*(*abi.RemoteBuffer)(unsafe.Pointer(&r.Wr)) = abi.RemoteBuffer{Addr: uint64(addr), Rkey: uint32(key)}
}

// Close frees the list. Requests that have been posted are not affected.
func (l *SendList) Close() error {
	l.list.free()
	return nil
}

// ReceiveList is to receive queues what [SendList] is to send queues.
type ReceiveList struct{ list list[abi.RecvWR] }

// NewReceiveList makes a list with room for length requests.
func NewReceiveList(length int) (*ReceiveList, error) {
	l := new(ReceiveList)
	if err := l.list.allocate(length); err != nil {
		return nil, err
	}
	for i := range l.list.entries {
		e := &l.list.entries[i]
		e.request.Next, e.request.Sg_list = l.list.address(i+1), uintptr(unsafe.Pointer(&e.buffer))
	}
	return l, nil
}

// Len returns the room in the list, which is zero after Close.
func (l *ReceiveList) Len() int { return len(l.list.entries) }

// Set replaces request i. Like a slice, it panics unless i is below Len.
func (l *ReceiveList) Set(i int, r ReceiveRequest) {
	e := &l.list.entries[i]
	e.request.Wr_id = uint64(r.ID)
	e.request.Num_sge = l.list.setBuffer(i, r.Data, r.Key)
}

// Close frees the list. Requests that have been posted are not affected.
func (l *ReceiveList) Close() error {
	l.list.free()
	return nil
}
