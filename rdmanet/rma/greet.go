package rma

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/rdmanet"
)

const (
	// helloPatience bounds the wait for a peer that is no endpoint and says nothing.
	helloPatience = 30 * time.Second
	// linkPatience bounds the wait for a link that the connection's ends have agreed on.
	linkPatience = 5 * time.Second
)

var errNoGreeting = fmt.Errorf("no answer in %v; the peer is stopped, or is no rma endpoint: %w", helloPatience, context.DeadlineExceeded)

func (e *Endpoint) greet(ctx context.Context) error {
	ctx, cancel := context.WithTimeoutCause(ctx, helloPatience, errNoGreeting)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = e.conn.SetDeadline(sock.LongAgo) })
	mine := hello{id: e.self}
	for id, handler := range e.handlers {
		if handler != nil {
			mine.handlers[id/8] |= 1 << (id % 8)
		}
	}
	err := e.exchange(mine.encode(), func(theirs []byte) (err error) {
		e.peer, err = decodeHello((*[helloSize]byte)(theirs))
		return err
	})
	if err == nil {
		err = e.awaitLink()
	}
	if !stop() {
		if errors.Is(context.Cause(ctx), errNoGreeting) {
			return errNoGreeting
		}
		return ctx.Err()
	}
	return err
}

// exchange writes some bytes, and reads and checks as many.
func (e *Endpoint) exchange(mine []byte, check func(theirs []byte) error) error {
	written := make(chan error, 1)
	go func() { _, err := e.conn.Write(mine); written <- err }() // the connection may have no buffer
	theirs := make([]byte, len(mine))
	_, err := io.ReadFull(e.conn, theirs)
	if err == nil {
		err = check(theirs)
	}
	if err == nil {
		err = <-written
	}
	return err
}

// awaitLink takes the connection's link for direct access. A stream whose dial has not
// waited for its link gets it only as bytes flow, so the two sides tell each other, a
// byte at a time, for as long as either waits.
func (e *Endpoint) awaitLink() (err error) {
	began := time.Now()
	for pause, again := 100*time.Microsecond, true; again && err == nil; pause = min(2*pause, 5*time.Millisecond) {
		var waits byte
		if e.rings != nil && !e.claimLink() && e.Info().Transport != rdmanet.TCP && time.Since(began) < linkPatience {
			waits = 1
			time.Sleep(pause)
		}
		err = e.exchange([]byte{waits}, func(theirs []byte) error {
			again = waits|theirs[0] != 0
			return nil
		})
	}
	return err
}

// claimLink reports whether the endpoint has had a link.
func (e *Endpoint) claimLink() bool {
	if e.claimed {
		return true
	}
	l := e.rings.Claim()
	if e.claimed = l != nil; e.claimed && l.Direct() {
		e.files = l.OpenFiles()
	} else if e.claimed {
		e.device = newDevice(e, l)
	}
	return e.claimed
}
