package pgas

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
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
	all     []*session // oldest first
	waiting int        // callers, for room
}

type session struct {
	from     Rank
	endpoint *rma.Endpoint
	stop     context.CancelFunc
	silence  atomic.Int32 // as a peer's

	asked, exiled bool // under the lock of sessions
}

// roomPatience is how long a caller waits for room before it must call again.
func (s *settings) roomPatience() time.Duration { return s.Timeout / 2 }

func (ss *sessions) init(g *Group) {
	ss.group, ss.slots = g, make(chan struct{}, g.settings.MaxConnections)
}

func (ss *sessions) accept() {
	g := ss.group
	// A worker, since only the first Close of a listener waits until the port is free.
	if !g.spawn(func() { <-g.ctx.Done(); _ = g.listener.Close() }) {
		return
	}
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
	s := &session{from: hello.From}
	var err error
	if s.endpoint, err = rma.NewEndpoint(ctx, c, &rma.Config{Handlers: map[rma.HandlerID]rma.Handler{
		handlePing: answerPing,
		handlePong: func(*rma.Endpoint, []byte) { s.silence.Store(0) },
	}}); err != nil {
		return
	}
	defer s.endpoint.Close()
	var life context.Context
	life, s.stop = context.WithCancel(g.ctx)
	defer s.stop()
	defer context.AfterFunc(life, func() { _ = s.endpoint.Close() })()
	ss.enter(s)
	defer ss.leave(s)
	g.serve(s.endpoint, hello.From)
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
	case g.peers.isLost(hello.From):
		return exiled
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
	asking, stop := context.WithTimeout(ctx, ss.group.settings.roomPatience())
	defer stop()
	ss.group.spawn(func() {
		for ss.askOldest(); sleep(asking, retirePatience) == nil; {
			ss.askOldest()
		}
	})
	select {
	case ss.slots <- struct{}{}:
		return true
	case <-asking.Done():
		return false
	}
}

func (ss *sessions) askOldest() {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	if i := slices.IndexFunc(ss.all, func(s *session) bool { return !s.asked }); i >= 0 {
		ss.all[i].asked = true
		_ = ss.all[i].endpoint.SendActive(handleRetire, nil, nil)
	}
}

func (ss *sessions) retiring() []*session {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(ss.all), func(s *session) bool { return !s.asked })
}

func (ss *sessions) enter(s *session) {
	leaving := len(ss.retiring())
	ss.mu.Lock()
	ss.all = append(ss.all, s)
	crowded := ss.waiting > leaving
	ss.mu.Unlock()
	if crowded {
		ss.askOldest()
	}
}

func (ss *sessions) leave(s *session) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.all = slices.DeleteFunc(ss.all, func(other *session) bool { return other == s })
}

// exile tells a rank that it counts as lost, in case it was only stopped.
func (ss *sessions) exile(rank Rank) {
	ss.mu.Lock()
	defer ss.mu.Unlock()
	for _, s := range ss.all {
		if s.from == rank && !s.exiled {
			s.exiled = true
			_ = s.endpoint.SendActive(handleExile, nil, nil)
		}
	}
}
