// Package forward joins each connection that it accepts to one that it dials.
package forward

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/tasks"
)

// Config describes a forwarder.
type Config struct {
	Listen, Target Side
	DialTimeout    time.Duration
	Log            *slog.Logger
}

// Forwarder is a running forwarder.
type Forwarder struct {
	config   Config
	listener net.Listener
	journal  *journal

	closing   chan struct{} // closed when Shutdown begins
	accepting chan struct{} // closed when no connection can be added
	abort     context.CancelFunc
	relays    tasks.Group
	open      atomic.Int64
	aborted   atomic.Int64
}

// Start listens, and forwards until Shutdown. The context covers only the start.
func Start(ctx context.Context, c Config) (*Forwarder, error) {
	l, err := c.Listen.listen(ctx)
	if err != nil {
		return nil, err
	}
	lookup, cancel := context.WithTimeout(ctx, c.DialTimeout)
	defer cancel()
	if c.Target.leadsTo(lookup, l.Addr()) {
		_ = l.Close()
		return nil, ErrLoop
	}
	c.Listen.Address = l.Addr().String()
	f := &Forwarder{
		config: c, listener: l, journal: newJournal(c.Log),
		closing: make(chan struct{}), accepting: make(chan struct{}),
	}
	f.journal.listening(c.Listen, c.Target)
	ctx, f.abort = context.WithCancel(context.WithoutCancel(ctx))
	go f.accept(ctx)
	return f, nil
}

// Addr returns the listener's address.
func (f *Forwarder) Addr() net.Addr { return f.listener.Addr() }

// Shutdown closes the listener and waits for the open connections. When ctx
// ends it resets those that are left, and returns an error that counts them.
func (f *Forwarder) Shutdown(ctx context.Context) error {
	defer f.abort()
	close(f.closing)
	_ = f.listener.Close()
	<-f.accepting
	f.journal.draining(f.open.Load())
	defer context.AfterFunc(ctx, f.abort)()
	f.relays.Wait()
	aborted := f.aborted.Load()
	f.journal.stopped(aborted)
	if aborted > 0 {
		return fmt.Errorf("connections reset before they had finished: %d", aborted)
	}
	return nil
}

// The bounds of the pause after Accept has failed, as for want of descriptors.
const (
	minPause = 5 * time.Millisecond
	maxPause = 250 * time.Millisecond
)

func (f *Forwarder) accept(ctx context.Context) {
	defer close(f.accepting)
	for pause := minPause; ; {
		c, err := f.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil {
			f.journal.failed("accept failed", err)
			select {
			case <-time.After(pause):
			case <-f.closing:
			}
			pause = min(2*pause, maxPause)
			continue
		}
		pause = minPause
		client := newEnd(c)
		f.open.Add(1)
		f.relays.Go(func() {
			defer f.open.Add(-1)
			switch err := f.serve(ctx, client); {
			case err == nil:
			case ctx.Err() != nil:
				f.aborted.Add(1)
			case errors.Is(err, errCut):
				f.journal.failed("connection cut", err)
			default:
				f.journal.failed("dial failed", err)
			}
		})
	}
}

func (f *Forwarder) serve(ctx context.Context, client *end) error {
	// The log waits until a connection's path is known, and the relay does not.
	var logging tasks.Group
	defer logging.Wait()
	if f.config.Listen.Accelerated {
		logging.Go(func() { f.journal.connected(client.conn) })
	}
	dial, cancel := context.WithTimeout(ctx, f.config.DialTimeout)
	c, err := f.config.Target.dial(dial)
	cancel()
	if err != nil {
		client.reset()
		return err
	}
	target := newEnd(c)
	if f.config.Target.Accelerated {
		logging.Go(func() { f.journal.connected(c) })
	}
	return relay(ctx, client, target)
}
