package setup

import (
	"errors"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/rdmanet"
)

// record returns a function that gives a connection's events so far.
func record(t *testing.T) func(net.Conn) []string {
	var mu sync.Mutex
	events := map[string][]string{}
	t.Cleanup(rdmanet.Observe(func(e rdmanet.Event) {
		mu.Lock()
		defer mu.Unlock()
		key := fmt.Sprint(e.Local, e.Remote)
		events[key] = append(events[key], fmt.Sprint(e.Kind, " ", e.Info.Transport))
	}))
	return func(c net.Conn) []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(events[fmt.Sprint(c.LocalAddr(), c.RemoteAddr())])
	}
}

func TestReturnsShowEverywhere(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		kind, eventsOf, before := rdmanet.Transport(r.client.Kind()), record(t), rdmanet.Stats()
		defer rdmanet.Resume(kind)
		r.listen()
		ends := []net.Conn{r.dial(r.address()), r.accept()}
		require.NoError(t, r.listener.Close())
		want := []string{"opened " + kind.String()}
		for round := 1; round <= 2; round++ {
			r.requireCarried(ends[0], ends[1])
			assert.Equal(t, 2, rdmanet.Drain(kind))
			for _, c := range ends {
				eventually(t, "it moves", func() bool { return rdmanet.Inspect(c).Moved })
				assert.Equal(t, rdmanet.ReasonDrained, rdmanet.Inspect(c).Code)
			}
			assert.Equal(t, before.Transports[rdmanet.TCP].Open+2, rdmanet.Stats().Transports[rdmanet.TCP].Open)
			time.Sleep(3 * r.server.engine.Timing.Idle)

			rdmanet.Resume(kind)
			for _, c := range ends {
				eventually(t, "it returns", func() bool { return rdmanet.Inspect(c).Returns == round })
				assert.False(t, rdmanet.Inspect(c).Moved)
			}
			want = append(want, "moved tcp", "returned "+kind.String())
		}
		r.requireCarried(ends[1], ends[0])
		after := rdmanet.Stats()
		assert.Equal(t, before.Transports[kind].Opened+2, after.Transports[kind].Opened)
		assert.Equal(t, before.Transports[kind].Returns+4, after.Transports[kind].Returns)
		assert.Equal(t, before.Transports[kind].Open+2, after.Transports[kind].Open)
		assert.Equal(t, before.Moves[rdmanet.ReasonDrained]+4, after.Moves[rdmanet.ReasonDrained])

		want = append(want, "closed "+kind.String())
		for _, c := range ends {
			require.NoError(t, c.Close())
			eventually(t, "the last event comes", func() bool { return len(eventsOf(c)) >= len(want) })
			assert.Equal(t, want, eventsOf(c))
		}
	})
}

func TestConnectionsWithPlainPeersAreCounted(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		eventsOf, before := record(t), rdmanet.Stats()
		r.listen()
		plain := testnet.Plain().Listener(t)
		theirs := r.dialPlain()
		ours := []net.Conn{r.accept(), r.dial(plain.Addr().String())}
		requireExchange(t, theirs, ours[0])
		requireExchange(t, ours[1], r.keep(plain.Accept()))
		for _, c := range ours {
			assert.Equal(t, rdmanet.ReasonPlainPeer, rdmanet.Inspect(c).Code)
		}

		want := before.Transports[rdmanet.TCP]
		want.Opened, want.Open = want.Opened+2, want.Open+2
		want.BytesRead, want.BytesWritten = want.BytesRead+18001, want.BytesWritten+18001
		assert.Equal(t, want, rdmanet.Stats().Transports[rdmanet.TCP])
		assert.Equal(t, before.Fallbacks[rdmanet.ReasonPlainPeer]+2, rdmanet.Stats().Fallbacks[rdmanet.ReasonPlainPeer])
		for _, c := range ours {
			require.NoError(t, c.Close())
			eventually(t, "the last event comes", func() bool { return len(eventsOf(c)) >= 2 })
			assert.Equal(t, []string{"opened tcp", "closed tcp"}, eventsOf(c))
		}
		want.Open -= 2
		assert.Equal(t, want, rdmanet.Stats().Transports[rdmanet.TCP])
	})
}

func TestPeerThatExitsIsLetGoOfAndIsNoMove(t *testing.T) {
	for name, halfClose := range map[string]bool{"with its stream open": false, "after a half-close": true} {
		t.Run(name, func(t *testing.T) {
			r := shmRig(t)
			r.client.engine.Timing.Idle = time.Hour
			eventsOf, mappings := record(t), sharedMappings(t)
			server := startEcho(t, "stay")
			c := r.dial(server.Line(t))
			r.requireCarried(c, c)
			if halfClose {
				require.NoError(t, c.(rdmanet.Conn).CloseWrite())
			} else {
				server.Kill()
			}
			rest, err := io.ReadAll(c)
			assert.Empty(t, rest)
			server.Kill()
			require.Error(t, server.Wait(t))
			eventually(t, "the session ends", func() bool { return r.client.sessions.Load() == 0 })

			info := rdmanet.Inspect(c)
			assert.Equal(t, rdmanet.SharedMemory, info.Transport, info.Reason)
			require.NoError(t, errors.Join(err, c.Close()))
			r.requireNothingHeld(mappings)
			assert.Equal(t, []string{"opened shm", "closed shm"}, eventsOf(c))
		})
	}
}

func TestCloseDuringSetUpIsNoFailureAndNoMove(t *testing.T) {
	r := shmRig(t)
	eventsOf, accepts, declined := record(t), make(chan net.Conn, 1), make(chan struct{})
	// The kernel names no owner for a socket that has been closed.
	r.client.verify = func() error {
		accepted := <-accepts
		defer func() { accepts <- accepted }()
		assert.NoError(t, accepted.(rdmanet.Conn).CloseWrite())
		return sock.ErrNoOwner
	}
	r.server.handled = func(m wire.Message) {
		if m.Kind == wire.Decline {
			close(declined)
		}
	}
	r.asAProgram()
	r.listen()
	dialed, accepted := r.dial(r.address()), r.accept()
	accepts <- accepted
	<-declined
	assert.Equal(t, rdmanet.ReasonClosed, rdmanet.Inspect(dialed).Code)
	require.NoError(t, accepted.Close())
	assert.Equal(t, []string{"opened shm", "closed shm"}, eventsOf(accepted))
}

// The client stands still between its FIN and the release of its link, until the server has given up on that.
func TestSlowCloseIsNoMove(t *testing.T) {
	r := shmRig(t)
	r.server.settings.StallTimeout = 100 * time.Millisecond
	eventsOf, inControl, dropped := record(t), make(chan struct{}), make(chan struct{})
	r.client.handled = func(m wire.Message) {
		if m.Kind == wire.Drop {
			close(dropped)
		}
	}
	r.listen()
	dialed, accepted := r.dial(r.address()), r.accept()
	r.requireCarried(dialed, accepted)
	raw, err := dialed.(syscall.Conn).SyscallConn()
	require.NoError(t, err)
	var calls errgroup.Group
	calls.Go(func() error { _, err := io.ReadAll(accepted); return err })
	calls.Go(func() error { return raw.Control(func(uintptr) { close(inControl); <-dropped }) }) // which Close waits for
	<-inControl
	require.NoError(t, errors.Join(dialed.Close(), calls.Wait()))
	assert.Equal(t, []string{"opened shm", "closed shm"}, eventsOf(dialed))
}
