package conn

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/pinned"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/ringbuf"
)

const (
	ring     = 4096
	patience = time.Minute
)

// ends returns the two ends of a link and of its lifeline, with no proof.
func ends(t *testing.T, f fabric.Fabric) (both [2]Config) {
	t.Helper()
	s, ctx := settings.Default(), t.Context()
	s.StallTimeout = patience
	l, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	require.NoError(t, err)
	defer l.Close()
	door, err := f.Open(fabric.Binding{Addr: sock.AddrPort(l.Addr())}, &s)
	require.NoError(t, err)
	defer door.Close()

	finish := func(session fabric.Session, tcp *net.TCPConn, c *Config) error {
		var m fabric.Message
		err := errors.Join(session.Reserve(ring), session.Grant(ctx, &m), session.Receive(ctx, &m), session.Attach())
		link, linkErr := session.Link(ctx)
		*c = Config{Network: "tcp", Lifeline: tcp, Link: link, Settings: &s, Ledger: new(ledger.Ledger)}
		return errors.Join(err, linkErr)
	}
	var sides errgroup.Group
	sides.Go(func() error {
		tcp, err := l.AcceptTCP()
		session, doorErr := door.Accept()
		return errors.Join(err, doorErr, session.Admit(ctx), finish(session, tcp, &both[1]))
	})
	tcp, err := net.DialTCP("tcp", nil, l.Addr().(*net.TCPAddr))
	require.NoError(t, err)
	route, err := sock.Route(sock.AddrPort(l.Addr()))
	require.NoError(t, err)
	session, err := f.Knock(ctx, route, &s)
	require.NoError(t, err)
	require.NoError(t, errors.Join(finish(session, tcp, &both[0]), sides.Wait()))
	return both
}

func open(t *testing.T, config Config) *Conn {
	c := New(config)
	t.Cleanup(func() { _ = c.Close() })
	require.NoError(t, c.SetDeadline(time.Now().Add(patience)))
	return c
}

// liar returns a connection, and its peer's link and lifeline to misuse.
func liar(t *testing.T) (*Conn, Config) {
	leak.Check(t)
	both := ends(t, shm.Fabric{})
	peer := both[1]
	t.Cleanup(func() { _ = peer.Lifeline.Close(); peer.Link.Stop(); peer.Link.Free() })
	return open(t, both[0]), peer
}

func requireReset(t *testing.T, c *Conn) {
	t.Helper()
	_, err := io.ReadAll(c)
	require.ErrorIs(t, err, syscall.ECONNRESET)
	assert.ErrorContains(t, err, ringbuf.ErrProtocol.Error())
	_, err = c.Read(make([]byte, 1))
	require.ErrorIs(t, err, syscall.ECONNRESET, "the error lasts")
	_, err = c.Write([]byte{1})
	require.ErrorIs(t, err, syscall.EPIPE)
}

func TestPositionOutOfRangeResets(t *testing.T) {
	for _, mark := range []ringbuf.Mark{ringbuf.At(ring + 11), ringbuf.EndAt(1 << 40), ringbuf.At(9), ^ringbuf.Mark(0)} {
		c, peer := liar(t)
		peer.Link.Publish(ringbuf.At(10))
		_, err := io.ReadFull(c, make([]byte, 10))
		require.NoError(t, err)
		peer.Link.Publish(mark)
		requireReset(t, c)
	}
}

func TestCreditOutOfRangeResets(t *testing.T) {
	c, peer := liar(t)
	peer.Link.Release(ring + 1)
	n, err := c.Write(make([]byte, 2*ring))
	require.ErrorIs(t, err, syscall.EPIPE)
	assert.Equal(t, ring, n)
	requireReset(t, c)
}

func TestBadNoticeResets(t *testing.T) {
	for name, text := range map[string][]byte{
		"garbage":          []byte("GET / HTTP/1.1\r\nHost: example\r\n"),
		"a gap":            notice{kind: noticeMove, from: 11, to: ringbuf.At(20)}.encode(),
		"going back":       notice{kind: noticeMove, from: 0, to: ringbuf.EndAt(9)}.encode(),
		"more than a ring": notice{kind: noticeMove, from: 0, to: ringbuf.At(ring + 1)}.encode(),
	} {
		t.Run(name, func(t *testing.T) {
			c, peer := liar(t)
			peer.Link.Publish(ringbuf.At(10))
			_, err := peer.Lifeline.Write(text)
			require.NoError(t, err)
			requireReset(t, c)
		})
	}
}

func TestReplayThatIsCutShortIsNoEndOfStream(t *testing.T) {
	c, peer := liar(t)
	_, err := peer.Lifeline.Write(append(notice{kind: noticeMove, to: ringbuf.EndAt(10)}.encode(), "12345"...))
	require.NoError(t, errors.Join(err, peer.Lifeline.CloseWrite()))
	got, err := io.ReadAll(c)
	assert.Equal(t, "12345", string(got))
	require.ErrorIs(t, err, syscall.ECONNRESET)
	require.NotErrorIs(t, err, io.EOF)
}

func TestImmediateOutOfRangeResets(t *testing.T) {
	for _, immediate := range []uint32{ring + 1, 1<<31 | (ring + 1), 63 << 19, 63 << 25} {
		t.Run(fmt.Sprintf("%#x", immediate), func(t *testing.T) {
			leak.Check(t)
			device := sim.Start(t, sim.Seeded(uint64(immediate))).NewDevice()
			both := ends(t, &rc.Fabric{Provider: device, Budget: pinned.NewBudget(settings.MiB)})
			a, b := open(t, both[0]), open(t, both[1])
			device.Forge(immediate)
			for _, c := range []*Conn{a, b} {
				got, err := io.ReadAll(c)
				assert.Empty(t, got)
				require.ErrorIs(t, err, syscall.ECONNRESET)
			}
		})
	}
}

// sharedMappings returns the start and end of each connection's shared memory.
func sharedMappings(t *testing.T) (found [][2]int64) {
	maps, err := os.ReadFile("/proc/self/maps")
	require.NoError(t, err)
	for line := range strings.Lines(string(maps)) {
		var m [2]int64
		if _, err := fmt.Sscanf(line, "%x-%x", &m[0], &m[1]); err == nil && strings.Contains(line, "memfd:rdmanet") {
			found = append(found, m)
		}
	}
	return found
}

func TestScribblingHarmsOneConnectionOnly(t *testing.T) {
	leak.Check(t)
	memory, err := os.OpenFile("/proc/self/mem", os.O_RDWR, 0)
	require.NoError(t, err)
	defer memory.Close()
	healthy := ends(t, shm.Fabric{})
	a, b := open(t, healthy[0]), open(t, healthy[1])

	for seed := range byte(30) {
		others := sharedMappings(t)
		both := ends(t, shm.Fabric{})
		mapping := slices.DeleteFunc(sharedMappings(t), func(m [2]int64) bool { return slices.Contains(others, m) })
		require.NotEmpty(t, mapping)
		var calls errgroup.Group
		victims := []*Conn{open(t, both[0]), open(t, both[1])}
		for _, c := range victims {
			calls.Go(func() error { _, err := io.Copy(io.Discard, c); return err })
			calls.Go(func() error { _, err := io.Copy(c, rand.NewChaCha8([32]byte{seed})); return err })
		}
		noise := make([]byte, mapping[0][1]-mapping[0][0])
		_, _ = rand.NewChaCha8([32]byte{seed, 1}).Read(noise)
		_, err := memory.WriteAt(noise, mapping[0][0])
		require.NoError(t, err)

		want, got := noise[:ring], make([]byte, ring)
		_, err = io.Copy(a, bytes.NewReader(want))
		require.NoError(t, err)
		_, err = io.ReadFull(b, got)
		require.NoError(t, err)
		require.Equal(t, want, got)

		for _, c := range victims {
			require.NoError(t, c.Close())
		}
		require.Error(t, calls.Wait())
		require.Eventually(t, func() bool { return len(sharedMappings(t)) == len(others) }, patience, time.Millisecond)
	}
}
