package pgas

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"time"

	"github.com/go-rdma/rdma/rdmanet/rma"
)

const (
	// maxCallers is the most connections that are being admitted or wait for
	// room. Further ones wait in the listener's queue.
	maxCallers = 256
	// retirePatience is how long a caller waits for one session to retire before
	// it has the next asked.
	retirePatience = 100 * time.Millisecond
)

// sessions are the connections through which other ranks use this one.
type sessions struct {
	group *Group
	slots chan struct{} // one for each

	mu      sync.Mutex
	unasked []*rma.Endpoint // to retire, oldest first
	waiting int             // callers, for room
}

func (ss *sessions) init(g *Group) {
	ss.group, ss.slots = g, make(chan struct{}, g.settings.MaxConnections)
}

func (ss *sessions) accept() {
	g := ss.group
	for callers := make(chan struct{}, maxCallers); ; {
		callers <- struct{}{} // every holder lets go when the group closes
		c, err := g.listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil: // out of descriptors
			<-callers
			time.Sleep(10 * time.Millisecond)
		case !g.spawn(func() { ss.run(c, func() { <-callers }) }):
			_ = c.Close()
			return
		}
	}
}

func (ss *sessions) run(c net.Conn, settled func()) {
	g := ss.group
	defer c.Close()
	ctx, cancel := context.WithTimeout(g.ctx, g.settings.Timeout)
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	hello, ok := admit(c, g.settings.Secret, g.id, func(hello greeting) verdict { return g.judge(hello, c.RemoteAddr()) })
	ok = stop() && ok && hello.Group != 0 && ss.awaitRoom(ctx)
	if settled(); !ok {
		return
	}
	defer func() { <-ss.slots }()
	e, err := rma.NewEndpoint(ctx, c, &rma.Config{Handlers: map[rma.HandlerID]rma.Handler{
		handlePing: func(e *rma.Endpoint, _ []byte) { _ = e.SendActive(handlePong, nil, nil) },
	}})
	if err != nil {
		return
	}
	defer e.Close()
	defer context.AfterFunc(g.ctx, func() { _ = e.Close() })()
	ss.enter(e)
	defer ss.leave(e)
	g.serve(e, hello.From)
}

func (g *Group) judge(hello greeting, from net.Addr) verdict {
	switch {
	case int64(hello.Size) != int64(g.Size()) || g.checkRank(hello.From) != nil:
		return wrongSize
	case hello.To != g.Rank():
		return wrongGroup
	case hello.Group == 0 && g.Rank() == 0 && hello.Port != 0:
		return g.roster.enrol(hello.From, netip.AddrPortFrom(addrPortOf(from).Addr(), hello.Port))
	case hello.Group != g.id:
		return wrongGroup
	}
	return admitted
}

func (ss *sessions) awaitRoom(ctx context.Context) bool {
	select {
	case ss.slots <- struct{}{}:
		return true
	default:
	}
	ss.mu.Lock()
	ss.waiting++
	ss.mu.Unlock()
	defer func() {
		ss.mu.Lock()
		defer ss.mu.Unlock()
		ss.waiting--
	}()
	// A goroutine of its own asks, so that this one keeps its place in the queue.
	asking, stop := context.WithCancel(ctx)
	defer stop()
	ss.group.spawn(func() {
		for ss.askOldest(); sleep(asking, retirePatience) == nil; {
			ss.askOldest()
		}
	})
	select {
	case ss.slots <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

func (ss *sessions) askOldest() {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if len(ss.unasked) > 0 {
		_ = ss.unasked[0].SendActive(handleRetire, nil, nil)
		ss.unasked = slices.Delete(ss.unasked, 0, 1)
	}
}

func (ss *sessions) enter(e *rma.Endpoint) {
	ss.mu.Lock()
	ss.unasked = append(ss.unasked, e)
	leaving := len(ss.slots) - len(ss.unasked)
	crowded := ss.waiting > leaving
	ss.mu.Unlock()
	if crowded {
		ss.askOldest()
	}
}

func (ss *sessions) leave(e *rma.Endpoint) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.unasked = slices.DeleteFunc(ss.unasked, func(other *rma.Endpoint) bool { return other == e })
}
