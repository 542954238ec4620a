package setup

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

var errInjected = errors.New("injected fault")

// connectAfter connects with package net, and calls before once the port is known.
func (r *rig) connectAfter(before func(fabric.Ends)) net.Conn {
	r.t.Helper()
	target := sock.AddrPort(r.listener.Addr())
	d := net.Dialer{Control: func(_, _ string, raw syscall.RawConn) error {
		source, err := sock.Bind(raw, netip.AddrPortFrom(target.Addr(), 0))
		before(fabric.Ends{Local: source, Remote: target})
		return err
	}}
	return r.keep(d.Dial("tcp", target.String()))
}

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
	r.client.redirect = func(t *fabric.Target) { t.Addr = sock.AddrPort(r.listener.Addr()) }
	return l.Addr().String()
}

func TestBehindNATTheUntouchedConnectionIsUsed(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.client.settings.SetupTimeout = brief
		r.listen()
		address := r.proxy()
		for range 3 {
			client, _ := r.requireWorks(r.dial(address))
			assert.Equal(t, rdmanet.ReasonNotSeen, client.Code)
		}
		assert.EqualValues(t, 1, r.client.knocks.Load(), "only the first dial pays")
	})
}

func TestDialerThatTimesOutAfterSeenWithdraws(t *testing.T) {
	onBothFabrics(t, func(_ *testing.T, r *rig) {
		r.client.settings.SetupTimeout, r.client.deafAt = brief, 2
		r.listen()
		r.requireFallback(rdmanet.ReasonNotSeen, rdmanet.ReasonNotSeen)
	})
}

func TestDialerThatCannotWithdrawDialsAgain(t *testing.T) {
	onBothFabrics(t, func(_ *testing.T, r *rig) {
		r.client.settings.SetupTimeout, r.client.deafAt = brief, 2
		r.client.send = func(nth int, _ *fabric.Message) error {
			if nth == 2 {
				return errInjected
			}
			return nil
		}
		r.listen()
		r.requireFallback(rdmanet.ReasonNotSeen, rdmanet.ReasonPlainPeer)
	})
}

func TestFailureAfterTheProofLeadsToANewConnection(t *testing.T) {
	onBothFabrics(t, func(_ *testing.T, r *rig) {
		r.client.attachErr = errInjected
		r.listen()
		r.requireFallback(rdmanet.ReasonSetupFailed, rdmanet.ReasonPlainPeer)
	})
}

func TestListenerThatTimesOutResets(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.server.settings.SetupTimeout = brief / 5
		r.listen()
		_, err := r.announceAndConnect().Read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ECONNRESET)
		r.requireNothingToAccept()
	})
}

func TestOtherBytesThanTheProofMakeAPlainConnection(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.listen()
		c := r.announceAndConnect()
		hello := testnet.Payload{Seed: 5, Size: 100}
		require.NoError(t, hello.Send(c))
		accepted := r.accept()
		require.IsType(t, &net.TCPConn{}, accepted)
		require.NoError(t, hello.Verify(accepted))
		requireExchange(t, c, accepted)
	})
}

func TestLackOfMemoryIsFoundBeforeTheProof(t *testing.T) {
	noMemory := reason.New(reason.Memlock, "injected")
	for name, sideOf := range map[string]func(*rig) *side{
		"dialer":   func(r *rig) *side { return r.client },
		"listener": func(r *rig) *side { return r.server },
	} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				sideOf(r).reserveErr = noMemory
				sockets := 0
				r.base.Control = func(string, string, syscall.RawConn) error { sockets++; return nil }
				r.listen()
				r.requireFallback(rdmanet.ReasonMemlock, rdmanet.ReasonMemlock)
				assert.Equal(t, 1, sockets)
			})
		})
	}
}

func TestUnknownVersionFallsBack(t *testing.T) {
	later := func(_ int, m *fabric.Message) error { m[4] = 2; return nil }
	t.Run("dialer", func(t *testing.T) {
		onBothFabrics(t, func(_ *testing.T, r *rig) {
			r.client.send = later
			r.listen()
			r.requireFallback(rdmanet.ReasonVersion, rdmanet.ReasonPlainPeer)
		})
	})
	t.Run("listener", func(t *testing.T) {
		onBothFabrics(t, func(_ *testing.T, r *rig) {
			r.server.send = later
			r.listen()
			r.requireFallback(rdmanet.ReasonVersion, rdmanet.ReasonVersion)
		})
	})
}

func TestWrongTokenGetsNoLink(t *testing.T) {
	for name, nth := range map[string]int{"ack": 1, "grant": 3} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				r.server.send = func(n int, m *fabric.Message) error {
					if n == nth {
						m[20]++
					}
					return nil
				}
				r.listen()
				c := r.dial(r.listener.Addr().String())
				require.IsType(t, &net.TCPConn{}, c)
				require.IsType(t, &net.TCPConn{}, r.accept())
			})
		})
	}
}

func TestGarbageAndSilenceEndOneSetUpOnly(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.server.settings.SetupTimeout = brief / 5
		r.listen()
		sessions := []fabric.Session{r.knock()} // which stays silent
		for seed := range uint64(20) {
			garbage := fabric.Message(testnet.Payload{Seed: seed, Size: fabric.MessageSize}.Bytes())
			copy(garbage[:], "RDMN\x01\x01"[:seed%7])
			s := r.knock()
			require.NoError(t, s.Send(t.Context(), &garbage))
			sessions = append(sessions, s)
		}
		r.requireAccelerated()

		ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
		defer cancel()
		for _, s := range sessions {
			var answer fabric.Message
			require.NoError(t, s.Receive(ctx, &answer))
			assert.EqualValues(t, 3, answer[5], "want a decline")
			require.Error(t, s.Receive(ctx, &answer))
			require.NoError(t, ctx.Err())
			s.Close()
		}
		r.requireNothingToAccept()
	})
}

func TestSilentDoorCostsOneWait(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.client.settings.SetupTimeout = brief
		l, err := net.Listen("tcp", "127.0.0.1:0")
		require.NoError(t, err)
		defer l.Close()
		silent, err := r.server.Open(fabric.Binding{Addr: sock.AddrPort(l.Addr())}, r.server.settings)
		require.NoError(t, err)
		defer silent.Close()
		for range 3 {
			c := r.dial(l.Addr().String())
			assert.Equal(t, rdmanet.ReasonNoAnswer, rdmanet.Inspect(c).Code)
			requireExchange(t, c, r.keep(l.Accept()))
		}
		assert.EqualValues(t, 1, r.client.knocks.Load())
	})
}

func TestCancelledDialLeavesNothing(t *testing.T) {
	for name, deafAt := range map[string]int{"ack": 1, "seen": 2, "grant": 3} {
		t.Run(name, func(t *testing.T) {
			onBothFabrics(t, func(t *testing.T, r *rig) {
				r.client.deafAt = deafAt
				r.listen()
				ctx, cancel := context.WithCancel(t.Context())
				defer time.AfterFunc(50*time.Millisecond, cancel).Stop()
				_, err := r.dialer.Dial(ctx, &r.base, r.client.settings, "tcp", r.listener.Addr().String())
				require.ErrorIs(t, err, context.Canceled)
				require.IsType(t, &net.OpError{}, err) //nolint:testifylint // It must be the outermost type.

				r.client.deafAt = 0
				r.requireAccelerated()
			})
		})
	}
}
