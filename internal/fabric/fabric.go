package fabric

import (
	"context"
	"net"
	"net/netip"
	"syscall"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/ringbuf"
)

// Fabric is one way to reach peers. Its errors carry a reason.
type Fabric interface {
	Transport() transport.Kind
	// CheckDial returns a reason if the TCP connection to the target is going to
	// take a way that this fabric would not. It sends nothing. If raw is not nil,
	// that socket's options count too, and the result has the source that they select.
	CheckDial(raw syscall.RawConn, t Target, s *settings.Settings) (Target, error)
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

	SourceFixed bool      // the program chose Source
	Link        LinkIndex // the interface that the route leaves by
	ByRule      bool      // the route is not from the main table
}

// LinkIndex is the kernel's number for a network interface. Zero is none.
type LinkIndex int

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
	// CheckRoute returns a reason if the session's path would get round the
	// routing or the encryption that this host gives to the TCP connection.
	CheckRoute(tcp *net.TCPConn) error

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
