package handshake

import (
	"context"
	"crypto/subtle"
	"errors"
	"fmt"
	"net"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
)

// Offer is the dialer's half of a set-up. Announce comes before the TCP
// connection and Finish after it. An offer that does not end in a link ends with
// Withdraw or Close.
type Offer struct {
	session fabric.Session
	ends    fabric.Ends
	token   token // the listener's

	declined bool // the listener will treat the connection as a plain one
	written  bool // the connection holds a part of the proof
}

// NewOffer takes over a session, for the TCP connection that will have these ends.
func NewOffer(s fabric.Session, ends fabric.Ends) *Offer { return &Offer{session: s, ends: ends} }

// Announce tells the listener of the connection, and reserves the rings.
func (o *Offer) Announce(ctx context.Context) error {
	size := o.session.RingSize()
	// A listener that has already turned the session down has left its reason.
	sendErr := o.session.Send(ctx, message{kind: announce, ring: size, ends: o.ends}.encode())
	m, err := o.expect(ctx, ack)
	switch {
	case sendErr != nil && !o.declined:
		return fmt.Errorf("announcing the connection: %w", sendErr)
	case errors.Is(err, context.DeadlineExceeded):
		return reason.Wrap(reason.NoAnswer, "waiting at the server's door", err)
	case err != nil:
		return err
	case m.ring > size:
		return fmt.Errorf("the server asked for rings of %d bytes when offered %d", m.ring, size)
	}
	o.token = m.token
	return o.session.Reserve(m.ring)
}

// Finish proves that the TCP connection and the session have the same two
// owners, and returns the link.
func (o *Offer) Finish(ctx context.Context, tcp *net.TCPConn) (fabric.Link, error) {
	if _, err := o.expect(ctx, seen); errors.Is(err, context.DeadlineExceeded) {
		return nil, reason.Wrap(reason.NotSeen, "waiting for the server to accept the announced connection", err)
	} else if err != nil {
		return nil, err
	}
	if err := o.session.Vouch(o.ends); err != nil {
		return nil, err
	}
	if err := o.session.CheckRoute(tcp); err != nil {
		return nil, err
	}

	o.written = true
	mine, hash := newToken(), proof(o.token, o.session.Identity())
	if _, err := tcp.Write(append(hash[:], mine[:]...)); err != nil {
		return nil, err
	}
	m, err := o.expect(ctx, grant)
	if err != nil {
		return nil, fmt.Errorf("waiting for the server's rings: %w", err)
	}
	if subtle.ConstantTimeCompare(m.token[:], mine[:]) != 1 {
		return nil, reason.New(reason.Untrusted, "the holder of the door has not read the TCP connection")
	}
	if err := o.session.Attach(); err != nil {
		return nil, err
	}
	if err := o.session.Grant(ctx, message{kind: grant}.encode()); err != nil {
		return nil, err
	}
	return o.session.Link(ctx)
}

func (o *Offer) expect(ctx context.Context, want kind) (message, error) {
	m, err := expect(ctx, o.session, want)
	o.declined = errors.Is(err, errGivenUp)
	return m, err
}

// Declined reports whether the last step failed because the listener said no.
func (o *Offer) Declined() bool { return o.declined }

// Withdraw ends the offer, and reports whether the TCP connection can be used as
// a plain one. If not, it must be reset.
func (o *Offer) Withdraw(ctx context.Context, code reason.Code) bool {
	defer o.Close()
	return !o.written && (o.declined || o.session.Send(ctx, message{kind: withdraw, code: code}.encode()) == nil)
}

// Close ends an offer whose TCP connection will not be used.
func (o *Offer) Close() { o.session.Close() }
