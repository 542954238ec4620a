package setup

import (
	"context"
	"errors"
	"flag"
	"io"
	"math/rand/v2"
	"net"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/rdmanet"
)

var hostileSeeds = flag.Int("hostile", 40, "how many seeded peers that break the protocol to try in each role")

func TestClientsThatSayNothingPinNoMemory(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.listen()
		mappings := sharedMappings(t)
		ctx, cancel := context.WithCancel(t.Context())
		var clients tasks.Group
		for port := range uint16(20) {
			clients.Go(func() {
				if s, err := r.askForSession(ctx, r.nowhere(port+1)); err == nil {
					<-ctx.Done()
					s.Close()
				}
			})
		}
		time.Sleep(50 * time.Millisecond)
		assert.Zero(t, r.server.pinned())
		assert.Equal(t, mappings, sharedMappings(t))
		r.another().requireAccelerated()
		cancel()
		clients.Wait()
	})
}

func TestOneConnectionPinsOneIdleSessionAtMost(t *testing.T) {
	r := simRig(t)
	r.server.engine.Timing.Idle = time.Second
	r.listen()
	c := r.dialPlain()
	r.accept()
	for range 10 {
		s := r.session(sock.Ends(c))
		s.Send(wire.Message{Kind: wire.Ping})
		_, err := receive(t, s)
		require.NoError(t, err)
	}
	time.Sleep(brief)
	assert.LessOrEqual(t, r.server.pinned(), rdma.SessionCost())
}

// pretend plays along in a session without knowing a byte of the connection, until the
// session ends or it is declined. It returns the kinds of message that it has had.
func pretend(ctx context.Context, s *link.Session) (got []wire.Kind) {
	for {
		m, err := s.Receive(ctx)
		if err != nil {
			return got
		}
		switch got = append(got, m.Kind); m.Kind {
		case wire.Hint:
			s.Send(wire.Message{Kind: wire.Noted, Call: m.Call})
		case wire.Call:
			s.Send(wire.Message{Kind: wire.Answer, Call: m.Call, Ring: m.Ring, Flags: m.Flags})
			s.Send(wire.Message{Kind: wire.Offer, Call: m.Call, Ring: m.Ring, Link: 1})
		case wire.Propose:
			s.Send(wire.Message{Kind: wire.Accept, Call: m.Call, Serial: m.Serial, Proof: m.Proof})
		default:
		}
	}
}

// converse sends short messages each way, which gives the ends many chances to propose.
func converse(t *testing.T, a, b net.Conn) {
	t.Helper()
	for seed := range uint64(10) {
		for _, ends := range [][2]net.Conn{{a, b}, {b, a}} {
			payload := testnet.Payload{Seed: seed, Size: 40}
			require.NoError(t, errors.Join(payload.Send(ends[0]), payload.Verify(ends[1])))
		}
		time.Sleep(2 * time.Millisecond)
	}
	requireExchange(t, a, b)
}

// On shared memory a stranger is another user, whom users_linux_test.go plays.
func TestStrangerWhoCallsForAPlainClientGetsNothing(t *testing.T) {
	for name, flags := range map[string]wire.Flags{"as a dial": wire.InDial, "later": 0, "as if again": wire.Again} {
		t.Run(name, func(t *testing.T) {
			r := simRig(t)
			r.listen()
			plain, accepted := r.dialPlain(), r.accept()
			s := r.session(sock.Ends(plain))
			s.Send(wire.Message{Kind: wire.Call, Call: 1, Ends: sock.Ends(plain), Ring: 4096, Flags: flags})
			_, err := receive(t, s)
			require.NoError(t, err)
			ctx, cancel := context.WithCancel(t.Context())
			got := make(chan []wire.Kind)
			go func() { got <- pretend(ctx, s) }()
			converse(t, accepted, plain)
			cancel()
			if kinds := <-got; flags != wire.Again {
				assert.Equal(t, []wire.Kind{wire.Propose, wire.Withdraw, wire.Decline}, kinds)
			}
			assert.Zero(t, r.server.links.Load())
			assert.Equal(t, rdmanet.ReasonUntrusted, rdmanet.Inspect(accepted).Code)
		})
	}
}

func TestStrangerAtAPlainServersDoorGetsNothing(t *testing.T) {
	for name, inDial := range map[string]bool{"inside Dial": true, "after Dial": false} {
		t.Run(name, func(t *testing.T) {
			r := simRig(t)
			r.client.settings.SetupTimeout, r.client.settings.AwaitSetup = time.Second, inDial
			l := testnet.Plain().Listener(t)
			d, err := r.server.Listen(sock.Binding{Addr: sock.AddrPort(l.Addr())}, r.server.settings)
			require.NoError(t, err)
			ctx, cancel := context.WithCancel(t.Context())
			var stranger tasks.Group
			defer func() { cancel(); d.Close(); stranger.Wait() }()
			dialed, answered := make(chan struct{}), make(chan struct{})
			r.client.handled = func(m wire.Message) {
				if m.Kind == wire.Answer {
					close(answered)
				}
			}
			stranger.Go(func() {
				for request, err := d.Accept(); err == nil; request, err = d.Accept() {
					if request.Intro().Kind == wire.Hint {
						request.Reject(reason.NotSeen)
						continue
					}
					if !inDial {
						<-dialed
					}
					if s, err := request.Accept(ctx); assert.NoError(t, err) {
						pretend(ctx, s)
						s.Close()
					}
				}
			})
			c := r.dial(l.Addr().String())
			close(dialed)
			<-answered
			if inDial {
				first := r.keep(l.Accept())
				require.NotEqual(t, c.LocalAddr().String(), first.RemoteAddr().String(), "the dial is made again")
				marker, _ := io.ReadAll(first)
				assert.LessOrEqual(t, len(marker), wire.MarkerSize)
			}
			converse(t, c, r.keep(l.Accept()))
			assert.Zero(t, r.client.links.Load())
			assert.Equal(t, rdmanet.ReasonUntrusted, rdmanet.Inspect(c).Code)
		})
	}
}

// mangler makes a side that holds its connections break the protocol now and then.
type mangler struct {
	mu   sync.Mutex
	rand *rand.Rand
	past []wire.Message
}

// mangle returns what to send in place of a message.
func (g *mangler) mangle(m wire.Message) []wire.Message {
	g.mu.Lock()
	defer g.mu.Unlock()
	r := g.rand
	g.past = append(g.past, m)
	other := g.past[r.IntN(len(g.past))]
	number := func() uint64 { return [...]uint64{0, 1, 2, 3, 4097, 1 << 31, 1<<63 - 1, ^uint64(0)}[r.IntN(8)] }
	switch r.IntN(24) {
	case 0:
		return nil
	case 1:
		return []wire.Message{other, m}
	case 2:
		return []wire.Message{m, other}
	case 3:
		other.Kind, other.Ring = wire.Kind(1+r.IntN(int(wire.File))), 4096
		other.Link, other.Serial = wire.LinkID(r.IntN(3)), uint32(r.IntN(3))
		return []wire.Message{m, other}
	case 4:
		m.Position = number()
	case 5:
		m.Link, m.Serial = wire.LinkID(r.IntN(4)), uint32(r.IntN(4))
	case 6:
		m.Flags, m.Count = wire.Flags(r.Uint32()), uint32(number())
	case 7:
		return []wire.Message{m, {Kind: wire.End + wire.Kind(r.IntN(3)), Call: m.Call, Link: wire.LinkID(1 + r.IntN(2)), Serial: 1, Position: number()}}
	}
	return []wire.Message{m}
}

// use drives a connection whose peer may do anything. Every call must return.
func use(c net.Conn, seed uint64) {
	_ = c.SetDeadline(time.Now().Add(30 * time.Millisecond))
	var writer tasks.Group
	writer.Go(func() {
		if (testnet.Payload{Seed: seed, Size: 20 << 10}).Send(c) == nil && seed%3 != 0 {
			_ = c.(rdmanet.Conn).CloseWrite()
		}
	})
	_, _ = io.CopyN(io.Discard, c, 20<<10+int64(seed%2))
	writer.Wait()
	rdmanet.Inspect(c)
	_ = c.Close()
}

func TestPeerThatBreaksTheProtocolHarmsOnlyItsOwnConnections(t *testing.T) {
	for _, role := range []string{"client", "server"} {
		t.Run(role, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				const timeout = 40 * time.Millisecond
				r.listen()
				dialed, accepted := r.dial(r.address()), r.accept()
				hasty := *r.client.settings
				hasty.SetupTimeout, hasty.StallTimeout, hasty.RingSize = timeout, 4*timeout, 4096
				var mangled atomic.Int32
				for seed := range uint64(*hostileSeeds) {
					// The victim is the engine that has the healthy connection.
					bad, g := r.another(), &mangler{rand: rand.New(rand.NewPCG(seed, 1))}
					hostile := bad.client
					hostile.engine.Timing.Idle = timeout
					hostile.replace = func(m wire.Message) []wire.Message { mangled.Add(1); return g.mangle(m) }
					server := r.server
					if role == "server" {
						server, bad.dialer = hostile, r.dialer
					}
					bad.client, bad.server = &side{settings: &hasty}, &side{engine: server.engine, settings: &hasty}
					bad.listen()
					var ends tasks.Group
					ends.Go(func() {
						for c, err := bad.listener.Accept(); err == nil; c, err = bad.listener.Accept() {
							ends.Go(func() { use(c, seed) })
						}
					})
					for i := range uint64(3) {
						use(bad.dial(bad.address()), seed+i)
					}
					require.NoError(t, bad.listener.Close())
					ends.Wait()
					r.requireCarried(dialed, accepted)
				}
				assert.Greater(t, int(mangled.Load()), 5**hostileSeeds)
				requireExchange(t, dialed, accepted)
				assert.Zero(t, rdmanet.Inspect(dialed).Returns)
			})
		})
	}
}
