// Package fabric is the interface between a stream and the hardware under it.
//
// A Fabric makes Sessions, on which two processes agree to connect, and a
// Session ends as a Link, which carries the rings.
package fabric

import (
	"time"

	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// Side is one of the two kinds of call on a connection.
type Side uint8

// The sides.
const (
	Reading Side = iota
	Writing
)

// Delivery is how much of a finished stream is known to be in the peer's ring.
type Delivery uint8

// The degrees of delivery.
const (
	Unconfirmed   Delivery = iota
	DataDelivered          // every byte, but perhaps not the end marker
	AllDelivered
)

// Traits are the facts about a link that never change.
type Traits struct {
	Transport transport.Kind
	Device    string
	// Direct means that the outgoing ring is the peer's incoming ring, so a
	// published byte arrives even if this process dies the next moment.
	Direct bool
	// Chunk is how much to copy before telling the peer, so that its work
	// overlaps ours.
	Chunk int
	// PollCost is about how many looks at memory take as long as one Poll.
	PollCost int
}

// Link carries a ring each way and the marks that say how full they are.
//
// One goroutine at a time acts for each side. Wake, Flush and Stop may be called
// at any time. A link that has failed or stopped takes every call but does
// nothing, and its rings stay readable and writable until Free.
type Link interface {
	Traits() Traits
	// Rings returns the memory to write to and to read from. The peer can
	// change either at any time.
	Rings() (out, in []byte)
	// Watch names the function to call when the link fails, at most once. It
	// must not block. An error that wraps ringbuf.ErrProtocol blames the peer.
	// stalled is how long the link had made no progress by then.
	Watch(failed func(err error, stalled time.Duration))

	// Publish tells the peer that the outgoing ring is filled up to m.
	Publish(m ringbuf.Mark)
	// Release tells the peer that the incoming ring has been read up to pos.
	Release(pos ringbuf.Pos)
	// Mark returns how far the peer says it has written, for Reading, or read,
	// for Writing. It is cheap, and the caller checks the value.
	Mark(side Side) ringbuf.Mark

	// Poll looks for news from the peer, without blocking, and returns Mark.
	Poll(side Side) ringbuf.Mark
	// Polling brackets a stretch of repeated calls to Poll.
	Polling(on bool)
	// Park sleeps until side's mark reaches until or Wake is called. It may
	// return early.
	Park(side Side, until ringbuf.Mark)
	// Wake ends side's current or next Park.
	Wake(side Side)

	// Trim gives the outgoing ring's memory back to the system, if the link
	// can. The caller acts for Writing, and the peer has read everything.
	Trim()
	// Flush waits until what has been published has been delivered, giving up
	// when nothing has moved for patience.
	Flush(patience time.Duration) Delivery
	// Stop ends all traffic and frees all but the rings. When it returns, Mark
	// includes everything that was delivered. It takes bounded time.
	Stop()
	// Free unmaps the rings of a stopped link. No call overlaps or follows it.
	Free()
}
