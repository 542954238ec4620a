package pgas

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	mathrand "math/rand/v2"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// Join returns once all ranks have called it. config may be nil. The group
// outlives the context.
func Join(ctx context.Context, config *Config) (*Group, error) {
	s, err := settle(config, os.Getenv)
	if err != nil {
		return nil, err
	}
	g, err := newGroup(s)
	if err != nil || s.Size == 1 {
		return g, err
	}
	ctx, cancel := context.WithTimeout(ctx, s.JoinTimeout)
	defer cancel()
	if err := g.join(ctx); err != nil {
		_ = g.Close()
		return nil, fmt.Errorf("rank %d of %d joining: %w", s.Rank, s.Size, err)
	}
	return g, nil
}

// join has each rank enrol with rank 0 and hang up. The directory then goes down
// the barrier's tree, so that nobody needs a connection to everybody.
func (g *Group) join(ctx context.Context) error {
	enter := g.enrol
	if g.Rank() == 0 {
		enter = g.found
		if g.settings.meeting != "" {
			defer os.Remove(g.settings.meeting)
		}
	}
	if err := enter(ctx); err != nil {
		return err
	}
	g.spawn(g.sessions.accept)
	g.spawn(g.peers.watch)
	select {
	case <-g.roster.complete:
	case <-ctx.Done():
		return fmt.Errorf("%s: %w", g.roster.awaited(), ctx.Err())
	}
	if g.Rank() == 0 && g.settings.meeting != "" {
		_ = os.Remove(g.settings.meeting) // before anybody can join the next group
	}
	for _, child := range g.barrier.children() {
		if _, err := g.call(ctx, child, &message.Request{Op: message.Directory, Value: g.roster.directory.entries}); err != nil {
			return err
		}
	}
	return g.Barrier(ctx)
}

func (g *Group) listen(ctx context.Context, host string, port uint16) (at netip.AddrPort, err error) {
	lc := rdmanet.ListenConfig{Config: g.settings.Connection}
	if g.listener, err = lc.Listen(ctx, "tcp", net.JoinHostPort(host, strconv.Itoa(int(port)))); err != nil {
		return at, err
	}
	return addrPortOf(g.listener.Addr()), nil
}

func addrPortOf(a net.Addr) netip.AddrPort {
	tcp, _ := a.(*net.TCPAddr)
	return netip.AddrPortFrom(tcp.AddrPort().Addr().Unmap(), tcp.AddrPort().Port())
}

// literalHost returns Root's host if that is an IP address. A name may mean a
// loopback address on its own host, and another one everywhere else.
func (s *settings) literalHost() string {
	if a, err := netip.ParseAddrPort(s.Root); err == nil {
		return a.Addr().String()
	}
	if host, _, _ := net.SplitHostPort(s.Root); host == "localhost" {
		return host
	}
	return ""
}

// found is rank 0's way in.
func (g *Group) found(ctx context.Context) error {
	s := &g.settings
	if s.meeting != "" {
		s.Root, s.Secret = "127.0.0.1:0", rand.Text()
	}
	_, portText, _ := net.SplitHostPort(s.Root)
	port, _ := strconv.ParseUint(portText, 10, 16)
	at, err := g.listen(ctx, s.literalHost(), uint16(port))
	if err != nil {
		return fmt.Errorf("PGAS_ROOT must be an address of rank 0's host, with a free port: %w", err)
	}
	g.id = groupID(mathrand.Uint64() | 1)
	g.roster.open(s.Size, at)
	if s.meeting == "" {
		return nil
	}
	if err := os.WriteFile(s.meeting+".new", []byte(at.String()+" "+s.Secret), 0o600); err != nil {
		return err
	}
	return os.Rename(s.meeting+".new", s.meeting)
}

// enrol is the other ranks' way in.
func (g *Group) enrol(ctx context.Context) error {
	local, root, err := g.awaitRoot(ctx)
	if err != nil {
		return err
	}
	host := local.String()
	if local.IsLoopback() && g.settings.literalHost() == "" {
		host = ""
	}
	at, err := g.listen(ctx, host, 0)
	if err != nil {
		return err
	}
	g.roster.root = root
	c, id, err := g.dial(ctx, root, greeting{Port: at.Port()})
	if err != nil {
		return err
	}
	g.id = id
	return c.Close()
}

// awaitRoot returns once rank 0 listens. It tries with plain TCP, because rdmanet
// would remember that the address had nothing faster.
func (g *Group) awaitRoot(ctx context.Context) (local netip.Addr, root netip.AddrPort, err error) {
	s := &g.settings
	for pause := time.Millisecond; ; pause = min(2*pause, 250*time.Millisecond) {
		var failure error
		if s.meeting != "" {
			var text []byte
			text, failure = os.ReadFile(s.meeting)
			s.Root, s.Secret, _ = strings.Cut(string(text), " ")
		}
		if failure == nil {
			var c net.Conn
			if c, failure = (&net.Dialer{Timeout: s.Timeout}).DialContext(ctx, "tcp", s.Root); failure == nil {
				_ = c.Close()
				if c.LocalAddr().String() != c.RemoteAddr().String() { // TCP can connect a socket to itself
					return addrPortOf(c.LocalAddr()).Addr(), addrPortOf(c.RemoteAddr()), nil
				}
			}
		}
		if err == nil || ctx.Err() == nil {
			err = failure
		}
		if sleep(ctx, pause) != nil {
			return local, root, fmt.Errorf("rank 0 has not come: %w", errors.Join(ctx.Err(), err))
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// dial returns a connection that has been admitted.
func (g *Group) dial(ctx context.Context, to netip.AddrPort, hello greeting) (net.Conn, groupID, error) {
	d := rdmanet.Dialer{Config: g.settings.Connection}
	c, err := d.DialContext(ctx, "tcp", to.String())
	if err != nil {
		return nil, 0, err
	}
	hello.Size, hello.From = uint32(g.Size()), g.Rank()
	stop := context.AfterFunc(ctx, func() { _ = c.Close() })
	id, err := knock(c, g.settings.Secret, hello)
	if !stop() {
		err = fmt.Errorf("no answer from %v: %w", to, ctx.Err())
	}
	if err != nil {
		_ = c.Close()
		return nil, 0, err
	}
	return c, id, nil
}
