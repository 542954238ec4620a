package sim

import (
	"context"
	"slices"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
)

var errDisconnected = reason.New(reason.PathFailed, "the peer disconnected")

// Establish takes three messages: request, reply and ready. The dialer can send
// as soon as it has the reply, which is before the listener's call returns.
func (q *queuePair) Establish(ctx context.Context, intro []byte) error {
	n := q.net
	n.mu.Lock()
	defer n.mu.Unlock()
	err := q.enter(Establish, created)
	if err != nil {
		return err
	}
	if len(intro) > rc.MaxIntro {
		return q.violate(BadArgument, "an intro of %d bytes", len(intro))
	}
	if q.state = connecting; !q.passive {
		q.intro = append(slices.Clone(intro), make([]byte, rc.MaxIntro-len(intro))...)
	}
	if q.passive {
		n.later(q.deliverReply)
	} else {
		n.later(q.deliverRequest)
	}
	n.unlocked(func() {
		select {
		case err = <-q.answer:
		case <-ctx.Done():
			err = reason.Wrap(reason.NoAnswer, "connecting to "+q.remote.String(), ctx.Err())
		}
	})
	switch {
	case q.state != connecting:
	case err != nil:
		q.state = abandoned
	default:
		q.state = connected
	}
	return err
}

func (q *queuePair) Intro() []byte { return q.intro }

// settle decides the result of Establish, unless that has been done.
func (q *queuePair) settle(err error) {
	select {
	case q.answer <- err:
	default:
	}
}

func (q *queuePair) deliverRequest() {
	n := q.net
	if q.err != nil || q.losesOut || n.muted[q.remote.Addr()] {
		return
	}
	code := reason.PlainPeer
	for l := range n.listeners {
		if !l.covers(q.remote) {
			continue
		}
		if code = reason.Busy; len(l.requests) < Backlog {
			q.peer = l.device.newQueuePair(q.remote, q.local, l.options)
			q.peer.peer, q.peer.passive, q.peer.intro = q, true, q.intro
			l.requests = append(l.requests, q.peer)
			l.changed.Signal()
			return
		}
	}
	if !q.losesIn {
		q.settle(reason.New(code, "the request was refused"))
	}
}

func (q *queuePair) deliverReply() {
	if dialer := q.peer; q.err == nil && dialer.err == nil && dialer.state == connecting && q.reachesPeer() {
		q.joined, dialer.joined = true, true
		dialer.settle(nil)
		q.net.later(func() {
			if dialer.reachesPeer() {
				q.settle(nil)
			}
		})
	}
}

func (q *queuePair) Reject(code reason.Code) {
	q.net.mu.Lock()
	defer q.net.mu.Unlock()
	if q.require("Reject", fresh, created) != nil {
		return
	}
	if !q.passive {
		_ = q.violate(WrongState, "Reject on the dialer's side")
		return
	}
	q.state = abandoned
	q.refuse(code)
}

func (q *queuePair) refuse(code reason.Code) {
	q.refused = true
	if q.reachesPeer() {
		q.net.later(func() { q.peer.settle(reason.New(code, "the request was refused")) })
	}
}

// hangUp tells the peer that this end has gone. The news follows what is on the
// wire already, but does not wait for the peer to handle its completions.
func (q *queuePair) hangUp() {
	if peer := q.peer; !q.refused && q.reachesPeer() {
		q.net.later(func() {
			if peer.joined {
				peer.settle(nil)
			}
			for len(peer.unacked) > 0 {
				peer.acknowledge()
			}
			peer.report(errDisconnected)
		})
	}
}

// reachesPeer reports whether a packet sent now would arrive.
func (q *queuePair) reachesPeer() bool { return q.peer != nil && !q.losesOut && !q.peer.losesIn }
