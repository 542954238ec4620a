// Package tap lets a protocol on top of a connection use its rings in place or
// without blocking, and reach the link under them. Package conn provides that
// through here, so that it is no part of the exported API.
package tap

import (
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
)

// Of returns nil unless c is a *conn.Conn. Package conn sets it when it is initialized.
var Of = func(net.Conn) Tap { return nil }

// Tap is the rings of one connection.
type Tap interface {
	// Link returns the link, whose rings and marks stay the connection's own.
	Link() fabric.Link

	// Spin returns the longest that a wait should poll.
	Spin() time.Duration

	// TryRead reads what the ring holds, after polling for as long as so many looks
	// at memory take, at least once. It returns zero if there is nothing, and whenever
	// only Read can tell what comes next.
	TryRead(p []byte, looks int) int

	// TryWrite writes head and body if the ring has room for both now, and reports
	// whether it did.
	TryWrite(head, body []byte) bool

	// OnRings reports whether TryRead can still find anything.
	OnRings() bool

	// Reserve waits for room in the outgoing ring and lends it until Commit. All else
	// that writes or closes waits meanwhile, so the caller must not block. It lends
	// nothing if there is an error, or if the stream has left the ring.
	Reserve() ([]byte, error)

	// Commit sends the first n bytes that Reserve lent.
	Commit(n int)

	// Peek is Reserve for the incoming ring, until Discard. The peer may be able to
	// change the bytes, so the caller looks at each only once.
	Peek() ([]byte, error)

	// Discard consumes the first n bytes that Peek lent.
	Discard(n int)
}
