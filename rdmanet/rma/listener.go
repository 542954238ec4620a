package rma

import (
	"context"
	"errors"
	"net"
	"time"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/rdmanet"
)

// maxUnaccepted is the most clients that are being greeted or wait for Accept.
// Further ones wait in the queues below.
const maxUnaccepted = 1024

// Listener accepts endpoints.
type Listener struct {
	inner   net.Listener
	config  Config
	ready   chan *Endpoint
	ctx     context.Context // ends with the listener
	cancel  context.CancelFunc
	workers tasks.Group
}

// Listen listens on a TCP address, for clients on every transport.
func Listen(address string, config *Config) (*Listener, error) {
	l := &Listener{ready: make(chan *Endpoint)}
	if config != nil {
		l.config = *config
	}
	var err error
	lc := rdmanet.ListenConfig{Config: l.config.Connection}
	if l.inner, err = lc.Listen(context.Background(), "tcp", address); err != nil {
		return nil, err
	}
	l.ctx, l.cancel = context.WithCancel(context.Background())
	l.workers.Go(l.serve)
	return l, nil
}

func (l *Listener) serve() {
	for slots := make(chan struct{}, maxUnaccepted); ; {
		slots <- struct{}{} // Close ends every greeting
		c, err := l.inner.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		l.workers.Go(func() {
			defer func() { <-slots }()
			if err == nil {
				l.greet(c)
			}
		})
		if err != nil {
			time.Sleep(10 * time.Millisecond) // out of descriptors
		}
	}
}

func (l *Listener) greet(c net.Conn) {
	e, err := NewEndpoint(l.ctx, c, &l.config)
	if err != nil {
		return
	}
	select {
	case l.ready <- e:
	case <-l.ctx.Done():
		_ = e.Close()
	}
}

// Accept waits for a client. One that is no endpoint never reaches it. The
// handlers of an endpoint may run before Accept has returned it.
func (l *Listener) Accept(ctx context.Context) (*Endpoint, error) {
	select {
	case e := <-l.ready:
		return e, nil
	case <-l.ctx.Done():
		return nil, ErrClosed
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Addr returns the listener's address.
func (l *Listener) Addr() net.Addr { return l.inner.Addr() }

// Close frees the address and wakes Accept. Accepted endpoints live on. A second
// Close does nothing.
func (l *Listener) Close() error {
	l.cancel()
	_ = l.inner.Close()
	l.workers.Wait()
	return nil
}
