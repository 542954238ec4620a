package setup

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/rdmanet"
)

func (r *rig) inBackground() {
	r.client.settings.Upgrade, r.server.settings.Upgrade = settings.InBackground, settings.InBackground
}

// behindAnotherDoor has the dialer's calls find nobody, as on a shared port.
func (r *rig) behindAnotherDoor() {
	r.client.redirect = func(door *link.Address) { door.Remote = r.nowhere(1).Local }
}

// chat makes a connection busy, with a message each way in each round.
func chat(t *testing.T, a, b net.Conn, rounds uint64) {
	t.Helper()
	for seed := range rounds {
		for _, ends := range [][2]net.Conn{{a, b}, {b, a}} {
			payload := testnet.Payload{Seed: seed, Size: 30}
			_, err := ends[0].Write(payload.Bytes())
			require.NoError(t, errors.Join(err, payload.Verify(ends[1])))
		}
	}
}

// requireStaysOnTCP keeps a connection busy for several tries.
func (r *rig) requireStaysOnTCP(dialed, accepted net.Conn) (client, server rdmanet.Info) {
	r.t.Helper()
	for range 10 {
		chat(r.t, dialed, accepted, 30)
		time.Sleep(5 * time.Millisecond)
	}
	requireExchange(r.t, dialed, accepted)
	client, server = rdmanet.Inspect(dialed), rdmanet.Inspect(accepted)
	require.Equal(r.t, []rdmanet.Transport{rdmanet.TCP, rdmanet.TCP}, []rdmanet.Transport{client.Transport, server.Transport})
	return client, server
}

func TestShortExchangeInBackgroundCallsNoDoor(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.inBackground()
		r.listen()
		dialed, accepted := r.dial(r.address()), r.accept()
		for _, ends := range [][2]net.Conn{{dialed, accepted}, {accepted, dialed}} {
			message := testnet.Payload{Seed: 1, Size: 20 << 10}.Bytes()
			_, err := ends[0].Write(message)
			require.NoError(t, err)
			_, err = io.ReadFull(ends[1], message)
			require.NoError(t, err)
			assert.Equal(t, rdmanet.ReasonNotBusy, rdmanet.Inspect(ends[0]).Code)
		}
		time.Sleep(50 * time.Millisecond)
		assert.Zero(t, r.client.dials.Load()+r.server.dials.Load())
	})
}

func TestEveryPairingCarriesItsBytes(t *testing.T) {
	const plain settings.Upgrade = 0
	modes := map[string]settings.Upgrade{"plain": plain, "dial": settings.InDial, "background": settings.InBackground}
	for client, dials := range modes {
		for server, accepts := range modes {
			t.Run(client+" to "+server, func(t *testing.T) {
				onBothFabrics(t, func(t *testing.T, r *rig) {
					r.client.settings.Upgrade, r.server.settings.Upgrade = dials, accepts
					var l net.Listener
					if accepts == plain {
						l = testnet.Plain().Listener(t)
					} else {
						r.listen()
						l = r.listener
					}
					var dialed net.Conn
					if dials == plain {
						dialed = r.keep(net.Dial("tcp", l.Addr().String()))
					} else {
						dialed = r.dial(l.Addr().String())
					}
					accepted := r.keep(l.Accept())
					if dials != plain && accepts != plain {
						r.requireCarried(dialed, accepted)
						r.requireCarried(accepted, dialed)
						requireExchange(t, dialed, accepted)
						return
					}
					r.requireStaysOnTCP(dialed, accepted)
					for c, mode := range map[net.Conn]settings.Upgrade{dialed: dials, accepted: accepts} {
						if mode != plain {
							eventually(t, "the reason shows", func() bool { return rdmanet.Inspect(c).Code == rdmanet.ReasonPlainPeer })
						}
					}
				})
			})
		}
	}
}

func TestOneWayStreamGetsALinkWhoeverCalls(t *testing.T) {
	for _, caller := range []string{"dialer", "acceptor"} {
		for _, writer := range []string{"dialer", "acceptor"} {
			t.Run(fmt.Sprint("the ", caller, " calls and the ", writer, " writes"), func(t *testing.T) {
				onBothFabrics(t, func(t *testing.T, r *rig) {
					eventsOf, before := record(t), rdmanet.Stats()
					if r.inBackground(); caller == "acceptor" {
						r.behindAnotherDoor()
					}
					r.listen()
					ends := map[bool]net.Conn{}
					ends[true] = r.dial(r.address())
					ends[false] = r.accept()
					r.requireCarried(ends[writer == "dialer"], ends[writer != "dialer"])
					requireExchange(t, ends[true], ends[false])

					kind := rdmanet.Transport(r.client.Kind())
					after := rdmanet.Stats()
					assert.Equal(t, before.Transports[kind].Upgrades+2, after.Transports[kind].Upgrades)
					assert.Equal(t, before.Transports[kind].Returns, after.Transports[kind].Returns)
					assert.Equal(t, before.Fallbacks[rdmanet.ReasonNotBusy]+2, after.Fallbacks[rdmanet.ReasonNotBusy])
					for _, c := range ends {
						eventually(t, "the events come", func() bool { return len(eventsOf(c)) == 2 })
						assert.Equal(t, []string{"opened tcp", "upgraded " + kind.String()}, eventsOf(c))
					}
				})
			})
		}
	}
}

func TestLinkComesInTheMiddleOfOneCall(t *testing.T) {
	payload := testnet.Payload{Seed: 5, Size: 24 << 20}
	name := filepath.Join(t.TempDir(), "file")
	require.NoError(t, os.WriteFile(name, payload.Bytes(), 0o600))
	for call, send := range map[string]func(net.Conn) (int64, error){
		"Write": func(c net.Conn) (int64, error) {
			n, err := c.Write(payload.Bytes())
			return int64(n), err
		},
		"copy from a reader": func(c net.Conn) (int64, error) {
			return io.Copy(c, struct{ io.Reader }{bytes.NewReader(payload.Bytes())})
		},
		"copy from a file": func(c net.Conn) (int64, error) {
			file, err := os.Open(name)
			if err != nil {
				return 0, err
			}
			defer file.Close()
			return io.Copy(c, file)
		},
	} {
		for _, writer := range []string{"dialer", "acceptor"} {
			t.Run(call+" by the "+writer, func(t *testing.T) {
				r := shmRig(t)
				r.inBackground()
				r.listen()
				from, to := r.dial(r.address()), r.accept()
				if writer == "acceptor" {
					from, to = to, from
				}
				before := ledger.Process.Totals().Transports[r.client.Kind()].Read
				var calls errgroup.Group
				calls.Go(func() error {
					_, err := send(from)
					return errors.Join(err, from.(rdmanet.Conn).CloseWrite())
				})
				// However slow set-up is on this machine, a reader that waits for it leaves it time.
				require.NoError(t, payload.VerifyAll(readerFunc(func(p []byte) (int, error) {
					if rdmanet.Inspect(to).Transport == rdmanet.TCP {
						time.Sleep(time.Millisecond)
					}
					return to.Read(p)
				})))
				require.NoError(t, calls.Wait())
				assert.Greater(t, ledger.Process.Totals().Transports[r.client.Kind()].Read, before)
			})
		}
	}
}

type readerFunc func([]byte) (int, error)

func (f readerFunc) Read(p []byte) (int, error) { return f(p) }

// The dialer's first call finds nobody, so it opens its door. Then each side's call is held
// back until the other's is on its way too.
func TestCallsThatCrossEndInOneLink(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.inBackground()
		var tries, calls atomic.Int32
		r.client.redirect = func(door *link.Address) {
			if tries.Add(1) == 1 {
				door.Remote = r.nowhere(1).Local
			}
		}
		crossed := make(chan struct{})
		for _, s := range []*side{r.client, r.server} {
			first := sync.OnceFunc(func() {
				if calls.Add(1) == 2 {
					close(crossed)
				}
			})
			s.receive = func(m wire.Message) {
				if m.Kind == wire.Call {
					first()
					select {
					case <-crossed:
					case <-t.Context().Done():
					}
				}
			}
		}
		r.listen()
		dialed, accepted := r.dial(r.address()), r.accept()
		r.requireCarried(dialed, accepted)
		r.requireCarried(accepted, dialed)
		requireExchange(t, dialed, accepted)
		assert.EqualValues(t, 1, r.server.links.Load())
	})
}

// The server is so late to read the call of the dial that the stream has become busy, and it has called too.
func TestALateDialsCallGivesWayToTheAcceptors(t *testing.T) {
	r := shmRig(t)
	r.asAProgram()
	eventsOf := record(t)
	answered, answer := context.WithCancel(t.Context())
	handled, handle := context.WithCancel(t.Context())
	r.client.send = func(m *wire.Message) bool { return m.Kind != wire.Hint }
	r.server.receive = func(m wire.Message) {
		switch m.Kind {
		case wire.Call:
			<-answered.Done()
		case wire.Answer:
			answer()
			<-handled.Done()
		default:
		}
	}
	r.server.handled = func(m wire.Message) {
		if m.Kind == wire.Call {
			handle()
		}
	}
	r.listen()
	dialed, accepted := r.dial(r.address()), r.accept()
	for handled.Err() == nil {
		chat(t, dialed, accepted, 30)
	}
	r.requireCarried(dialed, accepted)
	r.requireCarried(accepted, dialed)
	assert.Equal(t, []string{"opened shm"}, eventsOf(dialed))
	assert.Equal(t, []string{"opened tcp", "upgraded shm"}, eventsOf(accepted))
}

// The dialer's first calls name a connection that the server does not have. Its next crosses the acceptor's.
func TestOnlyOneEndGivesWayAfterCallsInVain(t *testing.T) {
	r := shmRig(t)
	r.inBackground()
	type end struct {
		called, handled context.Context
		call, handle    func()
	}
	var client, server end
	var answers atomic.Int32
	var realCall atomic.Uint32
	for s, e := range map[*side]*end{r.client: &client, r.server: &server} {
		e.called, e.call = context.WithCancel(t.Context())
		e.handled, e.handle = context.WithCancel(t.Context())
		s.send = func(m *wire.Message) bool {
			switch {
			case m.Kind == wire.Answer:
				answers.Add(1)
			case m.Kind != wire.Call:
			case e == &server:
				e.call()
			case server.called.Err() == nil:
				m.Ends = r.nowhere(1)
			default:
				realCall.Store(uint32(m.Call))
				e.call()
			}
			return true
		}
		s.receive = func(m wire.Message) {
			if m.Kind == wire.Call && e == &client {
				<-e.called.Done()
			} else if m.Kind == wire.Answer {
				<-e.handled.Done()
			}
		}
		s.handled = func(m wire.Message) {
			if m.Kind == wire.Call && (e == &client || uint32(m.Call) == realCall.Load()) {
				e.handle()
			}
		}
	}
	r.listen()
	dialed, accepted := r.dial(r.address()), r.accept()
	for client.handled.Err() == nil || server.handled.Err() == nil {
		chat(t, dialed, accepted, 30)
	}
	r.requireCarried(dialed, accepted)
	assert.EqualValues(t, 1, answers.Load())
}

func TestStreamsThatTheAcceptorCallsForShareOneSession(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.inBackground()
		r.behindAnotherDoor()
		r.listen()
		for range 6 {
			r.requireCarried(r.dial(r.address()), r.accept())
		}
		eventually(t, "the others have ended", func() bool { return r.client.sessions.Load() == 1 && r.server.sessions.Load() == 1 })
	})
}

func TestStreamThatTheAcceptorCalledForMovesAndReturns(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		kind := rdmanet.Transport(r.client.Kind())
		defer rdmanet.Resume(kind)
		r.inBackground()
		r.behindAnotherDoor()
		r.listen()
		dialed, accepted := r.dial(r.address()), r.accept()
		r.requireCarried(dialed, accepted)
		rdmanet.Drain(kind)
		eventually(t, "it moves", func() bool { return rdmanet.Inspect(dialed).Moved && rdmanet.Inspect(accepted).Moved })
		chat(t, dialed, accepted, 3)
		time.Sleep(4 * r.client.engine.Timing.Idle) // so that on RDMA the session is gone
		rdmanet.Resume(kind)
		r.requireCarried(accepted, dialed)
		requireExchange(t, dialed, accepted)
		assert.Equal(t, 1, rdmanet.Inspect(dialed).Returns)
	})
}

func TestStreamThatBeganDuringADrainGetsALinkAfterIt(t *testing.T) {
	for name, mode := range map[string]settings.Upgrade{"dial": settings.InDial, "background": settings.InBackground} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				kind := rdmanet.Transport(r.client.Kind())
				defer rdmanet.Resume(kind)
				r.client.settings.Upgrade = mode
				r.listen()
				rdmanet.Drain(kind)
				dialed, accepted := r.dial(r.address()), r.accept()
				// That is time for more tries than a lasting refusal is given.
				for end := time.Now().Add(40 * r.client.engine.Timing.Retry); time.Now().Before(end); time.Sleep(time.Millisecond) {
					chat(t, dialed, accepted, 5)
				}
				assert.Equal(t, rdmanet.ReasonDrained, rdmanet.Inspect(dialed).Code)
				rdmanet.Resume(kind)
				r.requireCarried(dialed, accepted)
			})
		})
	}
}

func TestTriesForAPlainPeerEnd(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		const maxTries = 32
		r.client.engine.Timing.Retry, r.server.engine.Timing.Retry = time.Millisecond, time.Millisecond
		r.inBackground()
		r.listen()
		l := testnet.Plain().Listener(t)
		pairs := [][2]net.Conn{{r.dialPlain(), r.accept()}, {r.dial(l.Addr().String()), r.keep(l.Accept())}}
		for quiet, end := 0, time.Now().Add(testnet.Patience); quiet < 200 && time.Now().Before(end); time.Sleep(time.Millisecond) {
			for _, pair := range pairs {
				chat(t, pair[0], pair[1], 5)
			}
			if min(r.client.dials.Load(), r.server.dials.Load()) >= maxTries {
				quiet++
			}
		}
		assert.EqualValues(t, maxTries, r.client.dials.Load())
		assert.EqualValues(t, maxTries, r.server.dials.Load())
	})
}

// Two connections of one host have the same local port, the same bytes and a server each.
// Only the first has a door, and only the second's server calls.
func TestCallForAnotherConnectionWithTheSamePortIsDeclined(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.inBackground()
		var declined atomic.Bool
		r.server.receive = func(m wire.Message) {
			assert.NotEqual(t, wire.Answer, m.Kind)
			declined.Store(declined.Load() || m.Kind == wire.Decline)
		}
		r.listen()
		plainServer := testnet.Plain().Listener(t)
		r.base.Control = switchOn(unix.SOL_SOCKET, unix.SO_REUSEADDR)
		r.base.LocalAddr = &net.TCPAddr{IP: loopback.AsSlice()}
		ours := r.dial(plainServer.Addr().String())
		r.base.LocalAddr = ours.LocalAddr()
		pairs := [][2]net.Conn{{ours, r.keep(plainServer.Accept())}, {r.keep(r.base.Dial("tcp", r.address())), r.accept()}}
		for end := time.Now().Add(testnet.Patience); !declined.Load(); time.Sleep(time.Millisecond) {
			require.True(t, time.Now().Before(end), "the call is declined")
			for _, pair := range pairs {
				chat(t, pair[0], pair[1], 30)
			}
		}
		for _, pair := range pairs {
			requireExchange(t, pair[0], pair[1])
		}
	})
}

func TestStreamThatWasHalfClosedBeforeItsLinkReturns(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		kind := rdmanet.Transport(r.client.Kind())
		defer rdmanet.Resume(kind)
		r.inBackground()
		r.listen()
		dialed, accepted := r.dial(r.address()), r.accept()
		require.NoError(t, accepted.(rdmanet.Conn).CloseWrite())
		r.requireCarried(dialed, accepted)
		rdmanet.Drain(kind)
		eventually(t, "it moves", func() bool { return rdmanet.Inspect(dialed).Moved && rdmanet.Inspect(accepted).Moved })
		rdmanet.Resume(kind)
		r.requireCarried(dialed, accepted)
	})
}

// kept is a wrapper whose Close leaves the socket to its successor, as in a reload.
type kept struct{ net.Listener }

func (kept) Close() error { return nil }

func TestSecondWrapperOfASocketTakesOver(t *testing.T) {
	r := shmRig(t)
	socket := testnet.Plain().Listener(t)
	old, young := rdmanet.Wrap(kept{socket}), rdmanet.Wrap(kept{socket})
	require.NoError(t, old.Close())
	defer young.Close()
	r.inBackground()
	dialed := r.dial(socket.Addr().String())
	require.NoError(t, dialed.(rdmanet.Conn).CloseWrite())
	r.requireCarried(r.keep(young.Accept()), dialed)
}
