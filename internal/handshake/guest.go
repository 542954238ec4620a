package handshake

import (
	"context"
	"crypto/subtle"
	"errors"
	"io"
	"net"
	"os"
	"time"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/ringbuf"
)

// farewell bounds the sending of a decline, which may follow a timeout.
const farewell = time.Second

// Arrival is how the listener's half of a set-up ends: with a link and its
// lifeline, with a plain connection and its reason, or with nothing.
type Arrival struct {
	TCP  *net.TCPConn
	Link fabric.Link
	Why  *reason.Error
}

// guest is the listener's half of a set-up.
type guest struct {
	lobby   *Lobby
	session fabric.Session
	ends    fabric.Ends
	token   token

	declined bool // the announcement was answered with a decline
}

// Refuse turns down a session from a door, in place of Serve.
func Refuse(s fabric.Session, code reason.Code) {
	if !s.Refuse(code) {
		_ = sendDecline(s, code)
		s.Close()
	}
}

func sendDecline(s fabric.Session, code reason.Code) error {
	ctx, cancel := context.WithTimeout(context.Background(), farewell)
	defer cancel()
	return s.Send(ctx, message{kind: decline, code: code}.encode())
}

// Serve takes over a session from a door and sees its set-up through, until ctx
// ends. It calls expecting with true and then false around the time in which a
// call to Claim is needed.
func (l *Lobby) Serve(ctx context.Context, s fabric.Session, expecting func(bool)) (a Arrival) {
	defer func() {
		if a.Link == nil {
			s.Close()
		}
	}()
	if s.Admit(ctx) != nil {
		return Arrival{}
	}
	g := guest{lobby: l, session: s, token: newToken()}
	tcp, err := g.awaitConnection(ctx, expecting)
	if err == nil {
		err = s.Vouch(g.ends)
	}
	if err == nil {
		err = s.CheckRoute(tcp)
	}
	if err != nil {
		if !g.declined && !errors.Is(err, errGivenUp) {
			_ = sendDecline(s, reason.Of(err).Code)
		}
		return Arrival{TCP: tcp, Why: reason.Of(err)}
	}

	// From here on the dialer may write the proof.
	_ = s.Send(ctx, message{kind: seen}.encode()) // it may have withdrawn and left
	stop := context.AfterFunc(ctx, func() { sock.Reset(tcp) })
	a, err = g.finish(ctx, tcp)
	if !stop() || err != nil {
		sock.Reset(tcp)
		return Arrival{}
	}
	return a
}

// awaitConnection answers the announcement and waits for its connection. It can
// return the connection together with an error.
func (g *guest) awaitConnection(ctx context.Context, expecting func(bool)) (*net.TCPConn, error) {
	m, err := expect(ctx, g.session, announce)
	if err != nil {
		return nil, err
	}
	g.ends = m.ends.Reversed()
	unclaimed, wake := context.WithCancel(ctx)
	defer wake()
	seat := g.lobby.enter(g.ends, wake)
	expecting(true)
	defer expecting(false)

	delivered, err := g.answer(ctx, min(m.ring, g.session.RingSize()))
	if delivered {
		g.lobby.confirm(seat)
	}
	if err == nil {
		_, err = expect(unclaimed, g.session, withdraw)
	}
	woken := errors.Is(err, context.Canceled) && ctx.Err() == nil
	if ctx.Err() != nil {
		err = reason.Wrap(reason.NotSeen, "waiting for the announced connection", ctx.Err())
	}
	switch tcp := g.lobby.leave(seat, err); {
	case !woken:
		return tcp, err
	case tcp == nil:
		return nil, reason.New(reason.Untrusted, "somebody else has announced the same connection")
	default:
		return tcp, nil
	}
}

// answer reserves the rings and sends an ack, or else a decline. It reports
// whether the dialer was still at the door to get either.
func (g *guest) answer(ctx context.Context, size ringbuf.Size) (delivered bool, err error) {
	if err = g.session.Reserve(size); err != nil {
		g.declined = true
		return sendDecline(g.session, reason.Of(err).Code) == nil, err
	}
	err = g.session.Send(ctx, message{kind: ack, ring: size, token: g.token}.encode())
	return err == nil, err
}

// finish does what follows "seen". An error means that tcp must be reset.
func (g *guest) finish(ctx context.Context, tcp *net.TCPConn) (Arrival, error) {
	if why, err := g.awaitProof(ctx, tcp); why != nil || err != nil {
		return Arrival{TCP: tcp, Why: why}, err
	}
	var written [2 * len(token{})]byte
	if _, err := io.ReadFull(tcp, written[:]); err != nil {
		return Arrival{}, err
	}
	if err := g.session.Grant(ctx, message{kind: grant, token: token(written[len(token{}):])}.encode()); err != nil {
		return Arrival{}, err
	}
	if _, err := expect(ctx, g.session, grant); err != nil {
		return Arrival{}, err
	}
	if err := g.session.Attach(); err != nil {
		return Arrival{}, err
	}
	link, err := g.session.Link(ctx)
	return Arrival{TCP: tcp, Link: link}, err
}

// awaitProof waits until the proof can be read from tcp, or returns the reason
// why the connection is a plain one.
func (g *guest) awaitProof(ctx context.Context, tcp *net.TCPConn) (*reason.Error, error) {
	ctx, cancel := context.WithCancel(ctx)
	withdrawn := make(chan *reason.Error, 1)
	go func() {
		defer close(withdrawn)
		if _, err := expect(ctx, g.session, withdraw); errors.Is(err, errGivenUp) {
			_ = tcp.SetReadDeadline(sock.LongAgo)
			withdrawn <- reason.Of(err)
		}
	}()
	have, matches, err := peekProof(tcp, proof(g.token, g.session.Identity()))
	cancel()
	why := <-withdrawn
	if why != nil {
		_ = tcp.SetReadDeadline(time.Time{})
	}
	switch {
	case matches:
		return nil, nil
	case why != nil && (err == nil || errors.Is(err, os.ErrDeadlineExceeded)):
		return why, nil
	case err == nil, errors.Is(err, io.EOF) && have == 0:
		return reason.New(reason.NotSeen, "the client used the announced connection as a plain one"), nil
	}
	return nil, err
}

// peekProof waits until tcp starts with want or with something else.
func peekProof(tcp *net.TCPConn, want token) (have int, matches bool, err error) {
	var got token
	for have < len(got) {
		if have, err = sock.Peek(tcp, got[:], have); err != nil {
			return have, false, err
		}
		if subtle.ConstantTimeCompare(got[:have], want[:have]) != 1 {
			return have, false, nil
		}
	}
	return have, true, nil
}
