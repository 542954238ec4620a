package fabric

import (
	"context"
	"net/netip"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// Fabric is one way to reach peers. Its errors carry a reason.
type Fabric interface {
	Transport() transport.Kind
	// Knock opens a session with the door of the listener at the target.
	Knock(ctx context.Context, t Target, s *settings.Settings) (Session, error)
	// Open opens the door of a TCP listener.
	Open(b Binding, s *settings.Settings) (Door, error)
}

// Target is where a dial goes, and how the routing table would get it there.
type Target struct {
	Addr   netip.AddrPort
	Source netip.Addr
	Local  bool // an address of this host
	OnLink bool // reached without a router
}

// Binding is the address of a TCP listener, as the kernel reports it.
type Binding struct {
	Addr   netip.AddrPort
	V6Only bool
}

// Door is where dialers knock.
type Door interface {
	// Accept waits for a session. It fails only when the door is closed or
	// lost, never because of one peer.
	Accept() (Session, error)
	// Close frees the door's address and wakes Accept. Sessions live on.
	Close()
}

// Ends are the addresses of a TCP connection as one side sees them.
type Ends struct{ Local, Remote netip.AddrPort }

// Reversed returns the connection as the other side sees it.
func (e Ends) Reversed() Ends { return Ends{Local: e.Remote, Remote: e.Local} }

// MessageSize is the size of every message that passes a door.
const MessageSize = 96

// Message is what passes a door. Package handshake gives it meaning.
type Message [MessageSize]byte

// MaxMessages is the most messages that one side of a session may send.
const MaxMessages = 3

// Session is a connection through a door. One goroutine at a time uses it, and
// ends with Close, Refuse or a successful Link.
type Session interface {
	// Affordable returns a reason if the process cannot spare what the session holds.
	Affordable() error
	// Admit completes a session that a Door accepted.
	Admit(ctx context.Context) error
	// Refuse turns a session down in place of Admit, and reports whether the
	// fabric could tell the dialer the code. If not, the session is still open.
	Refuse(code reason.Code) bool

	// Send returns once the peer is sure to get m, even if Close follows.
	Send(ctx context.Context, m *Message) error
	// Grant is Send that also gives the peer access to the reserved rings.
	Grant(ctx context.Context, m *Message) error
	// Receive returns the next message. It can be called again after ctx ends.
	Receive(ctx context.Context, m *Message) error

	// Identity names both ends of the session. It is the same on both sides,
	// and differs between the two halves of a relayed session.
	Identity() []byte
	// Vouch checks that the peer can be the owner of the remote end of a TCP
	// connection that both sides have accepted or connected.
	Vouch(tcp Ends) error

	// RingSize returns the size of ring that this side would like.
	RingSize() ringbuf.Size
	// Reserve takes all that a link with rings of this size needs.
	Reserve(size ringbuf.Size) error
	// Attach connects the rings, once the peer's grant has been received.
	Attach() error
	// Link proves the data path after both grants, and hands it over.
	Link(ctx context.Context) (Link, error)

	Close()
}
