package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/link/rdma"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// patience is a guard against hanging.
const patience = time.Minute

var (
	serverAddr = netip.MustParseAddrPort("10.0.0.2:7000")
	clientAddr = netip.MustParseAddr("10.0.0.1")
	doorAddr   = link.Address{Remote: serverAddr, Source: clientAddr}
	callIntro  = wire.Intro{Kind: wire.Call, Process: 7, Ends: wire.Ends{Local: netip.AddrPortFrom(clientAddr, 40000), Remote: serverAddr}}
	tinyQueues = rc.Depth{Send: 4, Receive: ringbuf.MinReceives}
)

// host is a simulated device with the transport on it.
type host struct {
	*sim.Device
	*rdma.Transport
}

// rig is two hosts on a simulated network.
type rig struct {
	t        *testing.T
	net      *sim.Network
	settings settings.Settings
	ring     ringbuf.Size
	client   host
	server   host
}

// steady is a network without pauses, whose devices never give up.
func steady(seed uint64) sim.Config {
	c := sim.Seeded(seed)
	c.Pauses, c.GivesUp = false, false
	return c
}

// strict is a steady network that handles no completion unless somebody polls or waits.
func strict(seed uint64) sim.Config {
	c := steady(seed)
	c.Laziness = time.Hour
	return c
}

// newRig fails a test that leaves a queue pair or pinned memory behind. Its watchdogs
// do not look, unless the test sets a stall timeout.
func newRig(t *testing.T, c sim.Config) *rig {
	t.Helper()
	r := &rig{t: t, net: sim.Start(t, c), settings: settings.Default(), ring: 4096}
	r.settings.SetupTimeout, r.settings.StallTimeout = patience, time.Hour
	for _, h := range r.hosts() {
		h.Device = r.net.NewDevice()
		h.Transport = &rdma.Transport{Provider: h.Device, Budget: budget.Pinned(settings.GiB)}
		t.Cleanup(func() { assert.Zero(t, h.pinned(), "pinned memory that was not returned") })
	}
	return r
}

// eachSeed runs a test for each seed, several at a time, since many mostly wait.
func eachSeed(t *testing.T, seeds uint64, network func(uint64) sim.Config, test func(t *testing.T, r *rig, seed uint64)) {
	var running tasks.Group
	defer running.Wait()
	const atOnce = 16
	for first := range uint64(atOnce) {
		running.Go(func() {
			for seed := first; seed < seeds; seed += atOnce {
				t.Run(fmt.Sprint(seed), func(t *testing.T) { test(t, newRig(t, network(seed)), seed) })
			}
		})
	}
}

func (r *rig) hosts() [2]*host { return [2]*host{&r.client, &r.server} }

func (h *host) pinned() settings.Size {
	used, _ := h.Budget.Usage()
	return used
}

// throughDoor runs the client's part while the server's door is open, and hands it the
// requests for sessions. It returns both sides' errors.
func (r *rig) throughDoor(client func(context.Context) error, server func(context.Context, link.Request) error) error {
	ctx, cancel := context.WithTimeout(r.t.Context(), r.settings.SetupTimeout)
	defer cancel()
	door, err := r.server.Transport.Listen(sock.Binding{Addr: serverAddr}, &r.settings)
	if err != nil {
		return err
	}
	var serving tasks.Group
	var serverErr error
	serving.Go(func() {
		if request, err := door.Accept(); err == nil {
			serverErr = server(ctx, request)
		} else if !errors.Is(err, net.ErrClosed) {
			serverErr = err
		}
	})
	err = client(ctx)
	door.Close()
	serving.Wait()
	return errors.Join(err, serverErr)
}

// trySessions returns both ends of a session, which end with the test.
func (r *rig) trySessions() (client, server *link.Session, err error) {
	err = r.throughDoor(func(ctx context.Context) (err error) {
		client, err = r.client.Dial(ctx, doorAddr, callIntro, &r.settings)
		return err
	}, func(ctx context.Context, request link.Request) (err error) {
		server, err = request.Accept(ctx)
		return err
	})
	for _, s := range []*link.Session{client, server} {
		if s != nil {
			r.t.Cleanup(s.Close)
		}
	}
	return client, server, err
}

func (r *rig) sessions() (client, server *link.Session) {
	client, server, err := r.trySessions()
	require.NoError(r.t, err)
	return client, server
}

// join makes a link in a session. A side that fails tells the other, as package peer does.
func (r *rig) join(clientSession, serverSession *link.Session) (client, server *stream, err error) {
	client, server = newStream(), newStream()
	err = r.throughDoor(func(ctx context.Context) error {
		ctx, drop := context.WithCancel(ctx)
		defer drop()
		token, await, err := serverSession.OfferLink(server.spec(r.ring))
		if err != nil {
			return err
		}
		var offering tasks.Group
		var serverErr error
		offering.Go(func() {
			if server.Link, serverErr = await(ctx); serverErr != nil {
				drop()
			}
		})
		if client.Link, err = clientSession.JoinLink(ctx, client.spec(r.ring), token, serverAddr.Port()); err != nil {
			drop()
		}
		offering.Wait()
		return errors.Join(err, serverErr)
	}, nil)
	client.start(r.t)
	server.start(r.t)
	return client, server, err
}

// setUp tries a whole set-up, and keeps only the link.
func (r *rig) setUp() (client, server *stream, err error) {
	clientSession, serverSession, err := r.trySessions()
	if err != nil {
		return nil, nil, err
	}
	defer clientSession.Close()
	defer serverSession.Close()
	return r.join(clientSession, serverSession)
}

func (r *rig) streams() (client, server *stream) {
	client, server, err := r.setUp()
	require.NoError(r.t, err)
	return client, server
}

// stream is the least that reads and writes through a link.
type stream struct {
	*link.Link
	writer ringbuf.Writer
	reader ringbuf.Reader
	spins  int // calls of Poll before each Sleep
	wakers [link.Counters]link.Waker

	failed  chan struct{}
	err     error
	stalled time.Duration
}

func newStream() *stream {
	s := &stream{failed: make(chan struct{})}
	for c := range s.wakers {
		s.wakers[c] = link.NewWaker()
	}
	return s
}

func (s *stream) spec(size ringbuf.Size) link.Spec {
	return link.Spec{Size: size, Failed: func(err error, stalled time.Duration) {
		s.err, s.stalled = err, stalled
		close(s.failed) // a second call panics
		for c := range s.wakers {
			s.wakers[c].Wake()
		}
	}}
}

func (s *stream) start(t *testing.T) {
	if s.Link != nil {
		s.writer, s.reader = ringbuf.NewWriter(s.Size(), 0), ringbuf.NewReader(s.Size(), 0)
		t.Cleanup(func() {
			s.Stop()
			s.Free()
		})
	}
}

func (s *stream) failure() error {
	select {
	case <-s.failed:
		return s.err
	default:
		return nil
	}
}

var errHang = errors.New("the link stands still")

// await waits until a counter reaches until, or the link has failed.
func (s *stream) await(c link.Counter, until ringbuf.Pos) error {
	if s.spins > 0 {
		s.Polling(true)
		for range s.spins {
			s.Poll(c)
		}
		s.Polling(false)
	}
	began := time.Now()
	defer time.AfterFunc(patience, s.wakers[c].Wake).Stop()
	for s.Position(c) < until {
		if err := s.failure(); err != nil {
			if s.Stop(); s.Position(c) < until {
				return err
			}
			break
		}
		if s.Sleep(c, until, &s.wakers[c]); time.Since(began) >= patience {
			return errHang
		}
	}
	return nil
}

// publish gives p to the link, and does not wait for the peer's device.
func (s *stream) publish(p []byte) error {
	for len(p) > 0 {
		if s.writer.Space().Length == 0 {
			err := s.await(link.Credit, s.writer.Credited()+1)
			if err = errors.Join(err, s.writer.Credit(s.Position(link.Credit))); err != nil {
				return err
			}
		}
		n := copy(s.writer.Space().In(s.Out), p)
		s.writer.Advance(n)
		s.Publish(s.writer.Written())
		p = p[n:]
	}
	return nil
}

// write returns when the peer's device has p.
func (s *stream) write(p []byte) error {
	if err := s.publish(p); err != nil {
		return err
	}
	return s.await(link.Confirmed, s.writer.Written())
}

// writeAll is write in ragged pieces, which do not wait for each other.
func (s *stream) writeAll(p []byte) error {
	pieces := rand.New(rand.NewPCG(uint64(len(p)), 0))
	for len(p) > 0 {
		n := min(len(p), 1+pieces.IntN(1<<pieces.IntN(13)))
		if err := s.publish(p[:n]); err != nil {
			return err
		}
		p = p[n:]
	}
	return s.write(nil)
}

var errCorrupt = errors.New("the stream is not what was written")

// expect reads as many bytes as want has, and compares them.
func (s *stream) expect(want []byte) error {
	for len(want) > 0 {
		if s.reader.Data().Length == 0 {
			err := s.await(link.Arrived, s.reader.Arrived()+1)
			if err = errors.Join(err, s.reader.Arrive(s.Position(link.Arrived))); err != nil {
				return err
			}
		}
		data := s.reader.Data().In(s.In)
		n := min(len(data), len(want))
		if !bytes.Equal(data[:n], want[:n]) {
			return errCorrupt
		}
		s.reader.Advance(n)
		s.ReturnCredit(s.reader.Consumed())
		want = want[n:]
	}
	return nil
}

// exchange sends a payload each way at once. The first failure stops both
// links, as a message in the session would.
func exchange(a, b *stream, seed uint64, size int) error {
	var errs [4]error
	var calls, watchers tasks.Group
	done := make(chan struct{})
	for i, pair := range [2][2]*stream{{a, b}, {b, a}} {
		from, to, p := pair[0], pair[1], payload(2*seed+uint64(i), size+i)
		calls.Go(func() { errs[2*i] = from.writeAll(p) })
		calls.Go(func() { errs[2*i+1] = to.expect(p) })
		watchers.Go(func() {
			select {
			case <-from.failed:
				to.Driver.(rc.Handler).Fail(from.err)
			case <-done:
			}
		})
	}
	calls.Wait()
	close(done)
	watchers.Wait()
	return errors.Join(errs[:]...)
}

func payload(seed uint64, size int) []byte {
	r, p := rand.NewPCG(seed, 0), make([]byte, size)
	for i := range p {
		p[i] = byte(r.Uint64())
	}
	return p
}
