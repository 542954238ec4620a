// Package ringio is how a protocol on top of a connection uses its rings in place or
// without blocking. A stream takes and leaves links as it goes, so each call may find
// that there is no ring, and the caller then uses Read or Write.
package ringio

import (
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/link"
)

// Conn is a connection that has rings at times. A wrapper of one is not.
type Conn interface {
	net.Conn
	Lender() Lender
	Poller() Poller
}

// Lender lends the rings' memory. All else that uses that direction waits meanwhile, so
// the borrower must not block.
type Lender interface {
	// Reserve waits for room in the outgoing ring and lends it until Commit. It lends
	// nothing if there is an error, or no ring.
	Reserve() ([]byte, error)
	// Commit sends the first n bytes that Reserve lent.
	Commit(n int)
	// Flush returns when what has been committed no longer needs this process.
	Flush()
	// Peek is Reserve for the incoming ring, until Discard. The peer may be able to
	// change the bytes, so the caller looks at each only once.
	Peek() ([]byte, error)
	// Discard consumes the first n bytes that Peek lent.
	Discard(n int)
}

// Poller uses a connection without waiting.
type Poller interface {
	// TryRead reads what has arrived. A ring is first polled for as long as so many looks
	// at memory take. It returns zero if there is nothing, and whenever only Read can tell
	// what comes next.
	TryRead(p []byte, looks int) int
	// TryWrite writes head and body if the ring has room for both now, and reports whether
	// it did. Unlike Write's, its bytes may need this process until Close.
	TryWrite(head, body []byte) bool
	// Polling brackets a stretch of calls to TryRead.
	Polling(on bool)
	// State describes the connection now.
	State() State
	// Claim returns the stream's link, or nil. What the caller opens on it is its own,
	// so a link with a card is not leased again.
	Claim() *link.Link
}

// State is what a protocol needs to know of the connection under it.
type State struct {
	Reading, Writing bool          // on a ring
	Spin             time.Duration // the longest that a wait should poll
	// Lifeline is to be asked about its state, and neither read nor written while the
	// stream is in use.
	Lifeline *net.TCPConn
}
