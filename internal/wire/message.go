// Package wire holds every format that two processes exchange about their streams.
// Numbers are big-endian. It does no I/O.
package wire

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/ringbuf"
)

// Version is that of the protocol. Processes of two versions talk on plain TCP.
const Version = 4

const magic = "RDMN"

// Kind is what a message says. The client of a session is the process that went to
// the door, and the server the one that keeps it.
type Kind uint8

// The kinds, with the fields that each uses.
const (
	// Hint tells the server that a dial is coming. Call.
	Hint Kind = iota + 1
	// Noted answers a hint. Call.
	Noted
	// Decline ends a hint or a call, from either side, or with Call zero the session.
	// It has the same number and layout in every version. Call, Code, Flags.
	Decline
	// Call names a TCP connection. With a Code, it only says why the client will not
	// upgrade it. Call, Ends, Process, Ring, Token, Flags.
	Call
	// Answer says that the server holds the connection. With InDial it also accepts
	// a marker at offset zero, whose token is in Proof. Call, Ring, Token, Count (the
	// port of the server's lasting door), Flags. To a Busy call it gives the bytes that the
	// connection has carried: at least Position, and at most Serial more.
	Answer
	// Invite asks an acceptor to make a call in this session, not in a new one. Ends.
	Invite

	// Propose asks to put a marker at an offset. Call, Serial, Position, Proof (of
	// Count first bytes), Flags.
	Propose
	// Accept gives the token for the marker. Call, Serial, Token, Proof.
	Accept
	// Refuse turns a proposal down. Call, Serial.
	Refuse
	// Withdraw says that no marker will come. Call.
	Withdraw
	// Confirm returns the writer's token from a marker. Call, Token.
	Confirm

	// Offer has the client join a new link. Link, Ring, Token, Count (as in Answer).
	Offer
	// Joined says that it has. Link.
	Joined
	// Lease gives a free link to a stream. Call, Link, Serial.
	Lease
	// Leased says that the client's stream has it. Link, Serial.
	Leased
	// Resume says that the sender has read the link up to an overflow. Link, Serial.
	Resume
	// End says that the sender's stream is half closed, at a position of the link.
	// Link, Serial, Position.
	End
	// Release is End for a sender that reads no more from the link either.
	Release
	// Drop ends a link for good. Link, Code, and Call if it was leased.
	Drop

	// Ping asks for a Pong, which shows that the path works.
	Ping
	Pong

	// Doorbell says that a chunk's ready set has news. Link (the chunk), Position (when it
	// was rung, in Unix nanoseconds). Shared memory only.
	Doorbell
	// Chunk carries the descriptor of a new part of the arena. Ring, Count (links).
	// Shared memory only.
	Chunk
	// File carries a descriptor for the program that has a link. Link. Shared memory only.
	File

	// Address names one of the sender's addresses; see [CardAddress]. Proof (the address),
	// Count (the port), Serial (the card). RDMA only.
	Address

	kinds
)

func (k Kind) hasEnds() bool { return k == Call || k == Invite }

// Flags qualify a message.
type Flags uint8

// The flags.
const (
	// InDial: Dial has not returned, so a marker may go alone.
	InDial Flags = 1 << iota
	// Urgent: the dial cannot go on without an answer.
	Urgent
	// Again: the stream has had a call before, and Token shows that.
	Again
	// ExactRing: the program has chosen Ring.
	ExactRing
	// OfReceived: the proof is of bytes that the proposer has received, not sent.
	OfReceived
	// DoorClosed: the session's listener is gone, and another may have its door.
	DoorClosed
	// Busy: the call is made because the stream is busy, not because it has been dialed.
	Busy
	// ByAcceptor: the caller has accepted the connection.
	ByAcceptor

	// GivesWay: the dialer gives this call up if the acceptor's comes. No Call has OfReceived,
	// so the two share a bit.
	GivesWay = OfReceived
)

type (
	// CallID numbers the calls of a process, and is never zero.
	CallID uint32
	// LinkID numbers the links of a session.
	LinkID uint32
	// ProcessID is random, and lets a process know its own dials.
	ProcessID uint32
)

// Ends are the addresses of a TCP connection as one side sees them.
type Ends struct{ Local, Remote netip.AddrPort }

// Reversed returns the connection as the other side sees it.
func (e Ends) Reversed() Ends { return Ends{Local: e.Remote, Remote: e.Local} }

// Message is what travels in a session.
type Message struct {
	Kind    Kind
	Flags   Flags
	Call    CallID
	Ring    ringbuf.Size
	Code    reason.Code
	Token   Token
	Process ProcessID

	Ends Ends // of a Call or an Invite, as the client sees them

	// Of any other kind.
	Proof    Token
	Position uint64
	Link     LinkID
	Serial   uint32
	Count    uint32
}

// MessageSize is the length of every message.
const MessageSize = 96

// A message is
//
//	"RDMN" (4 bytes), version (1), kind (1), flags (1), zero (1), call (4), ring (4),
//	length of the code (1), code (23), token (16), body (36), process (4)
//
// The body of a Call or an Invite is two ends, each an IPv6 or IPv4-mapped address (16) and a
// port (2). Any other is proof (16), position (8), link (4), serial (4), count (4).
const (
	codeOffset, codeSize = 16, 24
	tokenOffset          = codeOffset + codeSize
	bodyOffset           = tokenOffset + len(Token{})
	endSize              = 18
)

var order = binary.BigEndian

// Append appends the message's MessageSize bytes.
func (m *Message) Append(b []byte) []byte {
	b = append(append(b, magic...), Version, byte(m.Kind), byte(m.Flags), 0)
	b = order.AppendUint32(order.AppendUint32(b, uint32(m.Call)), uint32(m.Ring))
	var code [codeSize]byte
	code[0] = byte(copy(code[1:], m.Code))
	b = append(append(b, code[:]...), m.Token[:]...)
	if m.Kind.hasEnds() {
		b = m.Ends.append(b)
	} else {
		b = order.AppendUint64(append(b, m.Proof[:]...), m.Position)
		b = order.AppendUint32(order.AppendUint32(order.AppendUint32(b, uint32(m.Link)), m.Serial), m.Count)
	}
	return order.AppendUint32(b, uint32(m.Process))
}

func (e Ends) append(b []byte) []byte {
	for _, end := range [...]netip.AddrPort{e.Local, e.Remote} {
		addr := end.Addr().As16()
		b = order.AppendUint16(append(b, addr[:]...), end.Port())
	}
	return b
}

func parseEnds(b []byte) Ends {
	end := func(b []byte) netip.AddrPort {
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), order.Uint16(b[16:]))
	}
	return Ends{Local: end(b), Remote: end(b[endSize:])}
}

// ParseMessage checks a message's form. One of another version gives a reason with
// the code Version.
func ParseMessage(b *[MessageSize]byte) (Message, error) {
	m := Message{Kind: Kind(b[5])}
	if string(b[:len(magic)]) != magic {
		return Message{}, errors.New("what came through the door is not rdmanet's protocol")
	}
	if length := min(int(b[codeOffset]), codeSize-1); length > 0 {
		// Only known codes pass, so no text of the peer's reaches a log.
		m.Code = reason.Known(string(b[codeOffset+1:][:length]))
	}
	switch {
	case b[4] != Version && m.Kind == Decline:
		return m, nil
	case b[4] != Version:
		return Message{}, reason.New(reason.Version, fmt.Sprintf("the peer speaks version %d, this side version %d", b[4], Version))
	case m.Kind == 0 || m.Kind >= kinds:
		return Message{}, fmt.Errorf("the peer sent a message of the unknown kind %d", m.Kind)
	}
	m.Flags, m.Call, m.Ring = Flags(b[6]), CallID(order.Uint32(b[8:])), ringbuf.Size(order.Uint32(b[12:]))
	m.Token, m.Process = Token(b[tokenOffset:]), ProcessID(order.Uint32(b[MessageSize-4:]))
	if body := b[bodyOffset:]; m.Kind.hasEnds() {
		m.Ends = parseEnds(body)
	} else {
		m.Proof, m.Position = Token(body), order.Uint64(body[16:])
		m.Link, m.Serial, m.Count = LinkID(order.Uint32(body[24:])), order.Uint32(body[28:]), order.Uint32(body[32:])
	}
	if (m.Kind == Call || m.Kind == Answer || m.Kind == Offer || m.Kind == Chunk) && !m.Ring.Valid() {
		return Message{}, fmt.Errorf("the peer asked for rings of %d bytes", m.Ring)
	}
	return m, nil
}
