package pgas

import (
	"context"
	"errors"
	"maps"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

func (ss *sessions) accept() {
	g := ss.group
	// A worker, since only the first Close of a listener waits until the port is free.
	if !g.spawn(func() { <-g.ctx.Done(); _ = g.listener.Close() }) {
		return
	}
	for callers := make(chan struct{}, maxCallers); ; {
		callers <- struct{}{} // every holder lets go when the group closes
		c, err := g.listener.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		if err != nil { // out of descriptors
			<-callers
			time.Sleep(10 * time.Millisecond)
			continue
		}
		heard := ss.expect()
		if !g.spawn(func() { ss.receive(c, func() { heard(); <-callers }) }) {
			_ = c.Close()
			return
		}
	}
}

// expect counts a caller as unheard until the function is called.
func (ss *sessions) expect() (heard func()) {
	done := make(chan struct{})
	ss.mu.Lock()
	defer ss.mu.Unlock()
	ss.unheard[done] = struct{}{}
	return func() {
		ss.mu.Lock()
		defer ss.mu.Unlock()
		delete(ss.unheard, done)
		close(done)
	}
}

// catchUp returns once this rank has read the notices that were posted to it.
func (ss *sessions) catchUp() {
	g := ss.group
	// Connections are accepted in order, so all earlier ones have been when this is answered.
	_, _ = g.exchangeAt(g.ctx, addrPortOf(g.listener.Addr()), greeting{Purpose: toProbe, To: g.Rank()}, message.Notice{}, g.settings.Timeout)
	ss.mu.Lock()
	unheard := slices.Collect(maps.Keys(ss.unheard))
	ss.mu.Unlock()
	ctx, cancel := withPatience(g.ctx, g.settings.beat()) // for callers that say nothing
	defer cancel()
	awaitAll(ctx, unheard)
}

func awaitAll(ctx context.Context, all []chan struct{}) bool {
	for _, done := range all {
		select {
		case <-done:
		case <-ctx.Done():
			return false
		}
	}
	return true
}

// receive is the life of a connection that another process has made.
func (ss *sessions) receive(c net.Conn, heard func()) {
	g := ss.group
	defer c.Close()
	ctx, cancel := withPatience(g.ctx, g.settings.Timeout+g.settings.hold())
	defer cancel()
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	h := newHandshake(c, g.settings.Secret)
	hello, notice, ok := h.hear(g.Size())
	if !ok || g.ctx.Err() != nil {
		heard()
		return
	}
	v := g.judge(hello, c.RemoteAddr())
	if v == admitted && hello.Purpose != toEnrol {
		g.losses.merge(hello.From, hello.Purpose, notice)
	}
	heard()

	var reply message.Notice
	switch {
	case hello.Purpose == toPost:
		return
	case v != admitted, hello.Purpose == toEnrol, hello.Purpose == toProbe:
	case hello.Purpose == toUse:
		if v = ss.hold(ss.awaitRoom); v == admitted {
			defer func() { <-ss.slots }()
		}
	case hello.Purpose == toTell:
		v = ss.hold(ss.awaitShutOut)
	default:
		v = ss.hold(func(ctx context.Context) (decided bool) {
			reply, decided = g.coordinator.decide(ctx, hello.From, hello.Purpose, notice)
			return decided
		})
	}
	if g.ctx.Err() == nil && h.answer(v, g.id, reply) == nil && v == admitted && hello.Purpose == toUse && stop() {
		ss.run(ctx, c, hello.From)
	}
}

// hold lets a caller wait a while, and otherwise has it call again. So a caller
// can tell a rank that is waiting from one that is stopped.
func (ss *sessions) hold(await func(context.Context) bool) verdict {
	select {
	case ss.held <- struct{}{}:
		defer func() { <-ss.held }()
	default:
		return later
	}
	ctx, cancel := context.WithTimeout(ss.group.ctx, ss.group.settings.hold())
	defer cancel()
	if await(ctx) {
		return admitted
	}
	return later
}

func (g *Group) judge(hello greeting, from net.Addr) verdict {
	switch {
	case int64(hello.Size) != int64(g.Size()) || g.checkRank(hello.From) != nil:
		return wrongSize
	case hello.ByteOrder != byteOrder:
		return wrongByteOrder
	case hello.To != g.Rank():
		return wrongGroup
	case hello.Purpose == toEnrol && g.Rank() == 0 && hello.Port != 0:
		return g.roster.enrol(hello.From, netip.AddrPortFrom(addrPortOf(from).Addr(), hello.Port))
	case hello.Group != g.id || hello.Purpose <= toEnrol || hello.Purpose > toAsk:
		return wrongGroup
	case g.losses.has(hello.From) && g.losses.isCutOff():
		return cutOff
	case g.losses.has(hello.From):
		return expelled
	}
	return admitted
}
