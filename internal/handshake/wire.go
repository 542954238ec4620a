// Package handshake is both halves of connection set-up, and its wire format.
//
//	dialer                             listener
//	  announce(ring, ends)   ─ door ─►
//	                         ◄─ door ─  ack(ring, token)     or decline(code)
//	  connect                ── TCP ─►
//	                         ◄─ door ─  seen                 or decline(code)
//	  proof, own token       ── TCP ─►
//	                         ◄─ door ─  grant(dialer's token)
//	  grant                  ─ door ─►
//
// Until it has written to TCP, the dialer may send withdraw(code). After a
// withdraw or a decline both sides use the TCP connection as a plain one. After
// any other failure it is reset, so no application ever reads a byte of the proof.
package handshake

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/ringbuf"
)

// A message is big-endian, and padded with zeros that the receiver ignores:
//
//	"RDMN" (4 bytes), version (1), kind (1), zeros (2), ring size (4), zeros (4), body
//
// The body of an announce is the dialer's end and then the listener's, each an
// IPv6 or IPv4-mapped address (16) and a port (2). That of an ack or a grant is
// a token (32). That of a decline or a withdraw is a length (1) and a reason
// code. A decline looks the same in every version.
const (
	magic   = "RDMN"
	version = 1

	ringOffset = 8
	bodyOffset = 16
	endSize    = 18
)

type kind uint8

const (
	announce kind = iota + 1
	ack
	decline
	seen
	withdraw
	grant
)

type token [32]byte

func newToken() (t token) {
	_, _ = rand.Read(t[:]) // never fails
	return t
}

// proof is what shows, on the TCP connection, that its dialer was given t in a
// session with this identity.
func proof(t token, identity []byte) token {
	return sha256.Sum256(append(append([]byte("rdmanet proof 1\x00"), t[:]...), identity...))
}

type message struct {
	kind  kind
	ring  ringbuf.Size // announce, ack
	ends  fabric.Ends  // announce, as the dialer sees them
	token token        // ack, grant
	code  reason.Code  // decline, withdraw
}

func (m message) encode() *fabric.Message {
	var b fabric.Message
	copy(b[:], magic)
	b[4], b[5] = version, byte(m.kind)
	binary.BigEndian.PutUint32(b[ringOffset:], uint32(m.ring))
	switch body := b[bodyOffset:]; m.kind {
	case announce:
		putEnd(body, m.ends.Local)
		putEnd(body[endSize:], m.ends.Remote)
	case ack, grant:
		copy(body, m.token[:])
	case decline, withdraw:
		body[0] = byte(copy(body[1:], m.code))
	}
	return &b
}

func putEnd(b []byte, end netip.AddrPort) {
	addr := end.Addr().As16()
	binary.BigEndian.PutUint16(b[copy(b, addr[:]):], end.Port())
}

func getEnd(b []byte) netip.AddrPort {
	return netip.AddrPortFrom(netip.AddrFrom16([16]byte(b)).Unmap(), binary.BigEndian.Uint16(b[16:]))
}

func decode(b *fabric.Message) (message, error) {
	m, body := message{kind: kind(b[5])}, b[bodyOffset:]
	if string(b[:len(magic)]) != magic {
		return message{}, errors.New("what came through the door is not rdmanet's protocol")
	}
	if b[4] != version && m.kind != decline {
		return message{}, reason.New(reason.Version, fmt.Sprintf("the peer speaks version %d, this side version %d", b[4], version))
	}
	switch m.kind {
	case announce:
		m.ends = fabric.Ends{Local: getEnd(body), Remote: getEnd(body[endSize:])}
	case ack, grant:
		m.token = token(body)
	case decline, withdraw:
		// Only known codes pass, so no text of the peer's reaches a log.
		m.code = reason.Known(string(body[1:][:min(int(body[0]), len(body)-1)]))
	case seen:
	default:
		return message{}, fmt.Errorf("the peer sent a message of the unknown kind %d", m.kind)
	}
	if m.kind == announce || m.kind == ack {
		if m.ring = ringbuf.Size(binary.BigEndian.Uint32(b[ringOffset:])); !m.ring.Valid() {
			return message{}, fmt.Errorf("the peer asked for rings of %d bytes", m.ring)
		}
	}
	return m, nil
}

// errGivenUp is in the chain of the reason for a peer's decline or withdraw.
var errGivenUp = errors.New("the peer chose TCP")

// expect receives the next message, which must be of the given kind.
func expect(ctx context.Context, s fabric.Session, want kind) (message, error) {
	var b fabric.Message
	if err := s.Receive(ctx, &b); err != nil {
		return message{}, err
	}
	m, err := decode(&b)
	switch {
	case err != nil:
		return message{}, err
	case m.kind == decline || m.kind == withdraw:
		return message{}, &reason.Error{Code: m.code, Cause: errGivenUp}
	case m.kind != want:
		return message{}, fmt.Errorf("the peer sent a message of kind %d out of turn", m.kind)
	}
	return m, nil
}
