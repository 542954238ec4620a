// Package link is what the two kinds of link have in common.
//
// A Transport leads to another process's door. Through it comes a Session, in which
// the two processes talk and make Links, each a pair of rings.
package link

import (
	"errors"
	"os"
	"sync/atomic"
	"time"
	"unsafe"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/memfd"
	"github.com/go-rdma/rdma/ringbuf"
)

// Counter is one of the positions that a link learns from the peer.
type Counter uint8

// The counters.
const (
	Arrived   Counter = iota // how far the peer has filled the incoming ring
	Credit                   // how far it has read the outgoing one
	Confirmed                // how much of the outgoing one no longer needs this process
	Counters
)

// Waker wakes one sleeping call.
type Waker struct{ C chan struct{} }

// NewWaker returns a waker that keeps one signal.
func NewWaker() Waker { return Waker{make(chan struct{}, 1)} }

// Wake ends the current or the next sleep.
func (w *Waker) Wake() {
	select {
	case w.C <- struct{}{}:
	default:
	}
}

// Link is a ring each way. Its positions run on from one lease to the next.
type Link struct {
	Driver
	// The peer can change either ring at any time.
	Out, In []byte
	// Chunk is how much to copy before telling the peer, so that its work overlaps ours.
	Chunk int
	// PollCost is about how many looks at memory take as long as one Poll.
	PollCost int

	// SharedMemory is set if Out is the peer's In.
	SharedMemory
	// OutOrigin and InOrigin are set with it. Each holds the position whose byte lies at
	// the start of its ring. A writer changes it only while the ring is empty.
	OutOrigin, InOrigin *atomic.Uint64
	// OpenCard is set on RDMA. It is called once, and returns nil if the link has
	// stopped or its send queue has no room.
	OpenCard func(CardHandler) Card
}

// SharedMemory is what only a link on shared memory can do.
type SharedMemory interface {
	// Trim gives the pages of one of the two rings back to the system. It is called when that
	// ring is empty and nobody writes to it.
	Trim(ring []byte)
	// Resize sets how much of the start of Out may be used, at least FirstWindow, and reports
	// whether the budget allows that. Less is for after Trim.
	Resize(window int) bool
	// ReaderSleeps reports whether the peer sleeps until Out has more bytes. It reads the cache
	// line that Publish uses, and not the credit's.
	ReaderSleeps() bool
	// OpenFiles returns the link's way to pass memory.
	OpenFiles() Files
}

// FirstWindow is how much of Out may be used before Resize.
const FirstWindow = 16 << 10

// Direct reports whether a published byte is in the peer's ring at once.
func (l *Link) Direct() bool { return l.SharedMemory != nil }

// Size returns the size of each ring.
func (l *Link) Size() ringbuf.Size { return ringbuf.Size(len(l.Out)) }

// Driver moves a link's positions. One goroutine at a time acts for each direction.
// A link that has failed or stopped takes every call but does nothing.
type Driver interface {
	// Publish tells the peer that Out is filled up to pos, and reports whether that
	// is confirmed already.
	Publish(pos ringbuf.Pos) bool
	// ReturnCredit tells the peer that In has been read up to pos.
	ReturnCredit(pos ringbuf.Pos)
	// Position is cheap. The value is the peer's word, which the caller checks.
	Position(Counter) ringbuf.Pos
	// Poll looks for news from the peer, without blocking, and returns Position.
	Poll(Counter) ringbuf.Pos
	// Polling brackets a stretch of repeated calls to Poll.
	Polling(on bool)
	// Sleep returns when the counter has reached until, when w is woken, or early.
	Sleep(c Counter, until ringbuf.Pos, w *Waker)
	// Stop ends all traffic, at any time and within a bounded one. When it returns,
	// Arrived is final and holds all that the peer may take for confirmed.
	Stop()
	// Free unmaps the rings of a stopped link. No call but Stop and Polling follows it.
	Free()
}

// Spec is what a link is made to.
type Spec struct {
	Size ringbuf.Size
	// Failed is called at most once, and must not block. An error that wraps
	// ringbuf.ErrProtocol blames the peer. stalled is how long nothing had moved.
	Failed func(err error, stalled time.Duration)
}

// MaxUnclaimed bounds the descriptors that a peer can make this process hold for one
// link. Any more that it sends before they are mapped or declined are dropped.
const MaxUnclaimed = 64

// Files passes shared memory to the peer of a link. It outlives the link.
type Files interface {
	// Send lets the peer map m, and returns the id by which it can ask for it.
	Send(m *memfd.Memory, writable bool) (memfd.ID, error)
	// Map maps memory that the peer has sent, for UnmapPages. With size zero it
	// only drops the descriptor.
	Map(id memfd.ID, size int, writable bool) ([]byte, error)
	// SameUser reports whether the peer was this process's user when it connected.
	SameUser() bool
	// PeerExited reports whether the peer's process is known to run no more.
	PeerExited() bool
	// Close drops the descriptors that nobody has asked for.
	Close()
}

// CardSlots is how many one-sided requests may be in flight.
const CardSlots = 32

// Card posts reads, writes and atomics on a link's queue pair, beside the ring.
type Card interface {
	// Limits returns what the device can do.
	Limits() rc.Limits
	// Domain returns where memory is pinned for the requests of both ends.
	Domain() Domain
	// Post posts requests. If they cannot be, Stopped follows.
	Post([]rc.Send)
	// Poll looks for completions. The caller holds no lock that the handler takes.
	Poll()
	// Stop stops the link.
	Stop()
}

// Domain pins memory for one peer. The cards of a session have equal ones, and its keys work
// on all their links.
type Domain interface {
	// Pin pins mem until Unpin, which must follow even if every link has stopped. It leaves a
	// reserve of the budget to rings, unless it is replacing a pin that is about to go.
	Pin(mem []byte, access rc.Access, replacing bool) (rc.Keys, error)
	// Unpin returns when no device touches mem by those keys. A request that names them
	// fails its link.
	Unpin(mem []byte, keys rc.Keys)
}

// ErrReserved is a refusal of Pin by this process's budget.
var ErrReserved = errors.New("what is left of the budget of pinned memory is reserved for rings")

// PagesUnder returns the size of the pages that mem lies in, which is what pinning it takes.
func PagesUnder(mem []byte) int {
	page := os.Getpagesize()
	offset := int(uintptr(unsafe.Pointer(unsafe.SliceData(mem))) % uintptr(page))
	return (offset + len(mem) + page - 1) / page * page
}

// CardHandler hears of one-sided requests. It is called without the link's lock, and
// may post.
type CardHandler interface {
	// Completed reports that the oldest n requests have succeeded.
	Completed(n int)
	// Stopped reports, once, that the link touches no memory any more. The
	// requests that are left may or may not have taken effect.
	Stopped()
}
