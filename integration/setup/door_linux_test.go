package setup

import (
	"context"
	"errors"
	"io"
	"net"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/listener"
	"github.com/go-rdma/rdma/rdmanet"
)

// proxy passes each TCP connection on to the rig's listener, and leaves the
// listener's door within reach, as NAT does.
func (r *rig) proxy() string {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(r.t, err)
	var copies tasks.Group
	r.t.Cleanup(func() { _ = l.Close(); copies.Wait() })
	pipe := func(to, from net.Conn) {
		_, _ = io.Copy(struct{ io.Writer }{to}, struct{ io.Reader }{from})
		_ = to.(*net.TCPConn).CloseWrite()
	}
	copies.Go(func() {
		for {
			in, err := l.Accept()
			if err != nil {
				return
			}
			defer in.Close()
			if out, err := net.Dial("tcp", r.listener.Addr().String()); assert.NoError(r.t, err) {
				defer out.Close()
				copies.Go(func() { pipe(in, out) })
				copies.Go(func() { pipe(out, in) })
			}
		}
	})
	r.client.redirect = func(a *link.Address) { a.Remote = sock.AddrPort(r.listener.Addr()) }
	return l.Addr().String()
}

// requireNoWait requires that a dial does not wait for set-up. It would for longer than
// its context allows, so no clock is read.
func (r *rig) requireNoWait(address string) net.Conn {
	r.t.Helper()
	patient := *r.client.settings
	patient.SetupTimeout = time.Hour
	ctx, cancel := context.WithCancel(r.t.Context())
	defer time.AfterFunc(testnet.Patience/6, cancel).Stop()
	return r.keep(r.dialer.Dial(ctx, &r.base, &patient, "tcp", address))
}

// requireOneTry requires that a dial gets TCP for a reason, and that the next ones take
// that from memory.
func (r *rig) requireOneTry(code rdmanet.ReasonCode) {
	r.t.Helper()
	r.keepPeers()
	r.server.engine.Timing.Retry = time.Minute
	r.listen()
	for range 3 {
		r.requireFallback(code, code)
	}
	assert.EqualValues(r.t, 1, r.server.links.Load())
}

func TestBehindNATTheUntouchedConnectionIsUsed(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.client.settings.SetupTimeout = brief
		r.listen()
		address := r.proxy()
		for range 2 {
			client, _ := r.requireWorks(r.dial(address))
			assert.Equal(t, rdmanet.ReasonNotSeen, client.Code, client.Reason)
		}
		dialed := r.requireNoWait(address)
		requireExchange(t, dialed, r.accept())
	})
}

func TestShortConnectionsBehindNATWaitOnce(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.asAProgram()
		r.listen()
		address := r.proxy()
		first := r.requireNoWait(address)
		requireExchange(t, first, r.accept())
		require.NoError(t, first.Close())
		r.client.settings.AwaitSetup = true
		requireExchange(t, r.requireNoWait(address), r.accept())
	})
}

func TestDialThatAnotherProcessAcceptsWorks(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.asAProgram()
		plain, err := net.ListenTCP("tcp", &net.TCPAddr{IP: loopback.AsSlice()})
		require.NoError(t, err)
		file, err := plain.File()
		require.NoError(t, err)
		defer file.Close()
		sibling, err := net.FileListener(file)
		require.NoError(t, err)
		defer sibling.Close()
		r.listener = listener.New(plain, r.server.engine, r.server.settings)
		defer r.listener.Close()

		for range 3 {
			dialed := r.requireNoWait(r.address())
			requireExchange(t, dialed, r.keep(sibling.Accept()))
			require.NoError(t, dialed.Close())
			r.requireCarried(r.requireNoWait(r.address()), r.accept())
		}
	})
}

// A connection's addresses are free again once it has been reset, although the server
// may not have closed it, or not even accepted it.
func TestResetConnectionDoesNotTakeTheNextCall(t *testing.T) {
	for name, acceptFirst := range map[string]bool{"accepted": true, "in the kernel's queue": false} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				r.listen()
				bound := net.Dialer{LocalAddr: &net.TCPAddr{IP: loopback.AsSlice()}} // so that no other socket shares its port
				first := r.keep(bound.Dial("tcp", r.address())).(*net.TCPConn)
				if acceptFirst {
					r.accept()
				}
				require.NoError(t, errors.Join(first.SetLinger(0), first.Close()))
				r.base.LocalAddr = first.LocalAddr()
				dialed := r.dial(r.address())
				if !acceptFirst {
					r.accept()
				}
				accepted := r.accept()
				r.requireCarried(dialed, accepted)
				requireExchange(t, dialed, accepted)
			})
		})
	}
}

func TestLackOfMemoryLeavesTheSameConnectionOnTCP(t *testing.T) {
	for name, sideOf := range map[string]func(*rig) *side{
		"dialer":   func(r *rig) *side { return r.client },
		"listener": func(r *rig) *side { return r.server },
	} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				sideOf(r).linkErr = reason.New(reason.Memlock, "injected")
				sockets := 0
				r.base.Control = func(string, string, syscall.RawConn) error { sockets++; return nil }
				r.listen()
				r.requireFallback(rdmanet.ReasonMemlock, rdmanet.ReasonMemlock)
				assert.Equal(t, 1, sockets)
			})
		})
	}
}

func TestLostMessageLeavesTheBytesIntact(t *testing.T) {
	for name, kind := range map[string]wire.Kind{
		"hint": wire.Hint, "noted": wire.Noted, "call": wire.Call, "answer": wire.Answer, "propose": wire.Propose,
		"accept": wire.Accept, "offer": wire.Offer, "joined": wire.Joined,
	} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(_ *testing.T, r *rig) {
				for _, s := range []*side{r.client, r.server} {
					s.settings.SetupTimeout = brief / 3
					s.send = func(m *wire.Message) bool { return m.Kind != kind }
				}
				r.listen()
				r.connect()
			})
		})
	}
}

func TestWrongTokenGetsNoLink(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.server.send = func(m *wire.Message) bool {
			if m.Kind == wire.Confirm {
				m.Token[3]++
			}
			return true
		}
		r.listen()
		dialed, accepted := r.dial(r.address()), r.accept()
		if dialed.LocalAddr().String() != accepted.RemoteAddr().String() {
			require.NotNil(t, r.network, "only RDMA dials again")
			accepted = r.accept()
		}
		assert.Equal(t, rdmanet.ReasonUntrusted, rdmanet.Inspect(dialed).Code)
		assert.Zero(t, r.client.links.Load())
		requireExchange(t, dialed, accepted)
	})
}

func TestGarbageEndsOneSessionOnly(t *testing.T) {
	r := shmRig(t)
	r.listen()
	silent := r.dialDoor()
	var garbled []net.Conn
	for seed := range uint64(20) {
		garbage := testnet.Payload{Seed: seed, Size: wire.MessageSize}.Bytes()
		copy(garbage, "RDMN\x02\xff"[:seed%7])
		c := r.dialDoor()
		_, err := c.Write(garbage)
		require.NoError(t, err)
		garbled = append(garbled, c)
	}
	r.requireAccelerated()
	for _, c := range append(garbled, silent) {
		_, err := io.ReadAll(c)
		require.NoError(t, err, "the server ends the session")
	}
	r.requireNothingToAccept()
}

func TestSilentDoorCostsOneWait(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.client.settings.SetupTimeout = brief
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		silent, err := r.server.Listen(sock.Binding{Addr: sock.AddrPort(l.Addr())}, r.server.settings)
		require.NoError(t, err)
		defer silent.Close()
		c := r.dial(l.Addr().String())
		assert.Equal(t, rdmanet.ReasonNoAnswer, rdmanet.Inspect(c).Code)
		requireExchange(t, c, r.keep(l.Accept()))
		requireExchange(t, r.requireNoWait(l.Addr().String()), r.keep(l.Accept()))
		assert.EqualValues(t, 1, r.client.dials.Load())
	})
}

func TestCancelledDialLeavesNothing(t *testing.T) {
	for name, kind := range map[string]wire.Kind{"answer": wire.Answer, "confirm": wire.Confirm, "offer": wire.Offer, "lease": wire.Lease} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				ctx, cancel := context.WithCancel(t.Context())
				returned := make(chan struct{})
				r.client.receive = func(m wire.Message) {
					if m.Kind == kind {
						cancel()
						<-returned
					}
				}
				r.listen()
				_, err := r.dialer.Dial(ctx, &r.base, r.client.settings, "tcp", r.address())
				close(returned)
				require.ErrorIs(t, err, context.Canceled)
				require.IsType(t, &net.OpError{}, err) //nolint:testifylint // It must be the outermost type.

				got, err := io.ReadAll(r.accept())
				assert.Empty(t, got)
				require.ErrorIs(t, err, syscall.ECONNRESET)
				r.requireAccelerated()
			})
		})
	}
}
