package rdma_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/pinned"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/ringbuf"
)

var (
	serverAddr = netip.MustParseAddrPort("10.0.0.2:7000")
	clientAddr = netip.MustParseAddr("10.0.0.1")
	target     = fabric.Target{Addr: serverAddr, Source: clientAddr}
	tinyQueues = rc.Depth{Send: 4, Receive: ringbuf.MinReceives}
)

// host is a simulated device with the transport on it.
type host struct {
	*sim.Device
	*rc.Fabric
}

// rig is two hosts on a simulated network.
type rig struct {
	t        *testing.T
	net      *sim.Network
	settings settings.Settings
	client   host
	server   host
}

// steady is a network on which no time passes unless somebody is kept waiting.
func steady(seed uint64) sim.Config {
	c := sim.Seeded(seed)
	c.Pauses, c.GivesUp = false, false
	return c
}

// onRig runs a test in virtual time. It fails if the test hangs, or leaves a
// goroutine, a queue pair or pinned memory behind.
func onRig(t *testing.T, c sim.Config, test func(t *testing.T, r *rig)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() {
			if t.Failed() {
				t.Logf("network: %+v", c)
			}
		})
		r := &rig{t: t, net: sim.Start(t, c), settings: settings.Default()}
		r.settings.RingSize = 4096
		for _, h := range r.hosts() {
			h.Device = r.net.NewDevice()
			h.Fabric = &rc.Fabric{Provider: h.Device, Budget: pinned.NewBudget(settings.GiB)}
			t.Cleanup(func() {
				used, _ := h.Budget.Usage()
				assert.Zero(t, used, "pinned memory that was not returned")
			})
		}
		test(t, r)
	})
}

func (r *rig) hosts() [2]*host { return [2]*host{&r.client, &r.server} }

// meet runs one function on each end of a new session, under the set-up timeout.
// Each has to end its session.
func (r *rig) meet(client, server func(context.Context, fabric.Session) error) (clientErr, serverErr error) {
	ctx, cancel := context.WithTimeout(r.t.Context(), r.settings.SetupTimeout)
	defer cancel()
	door, serverErr := r.server.Open(fabric.Binding{Addr: serverAddr}, &r.settings)
	var serving tasks.Group
	if serverErr == nil {
		serving.Go(func() {
			var s fabric.Session
			if s, serverErr = door.Accept(); serverErr == nil {
				serverErr = server(ctx, s)
			}
		})
	}
	s, clientErr := r.client.Knock(ctx, target, &r.settings)
	if clientErr == nil {
		clientErr = client(ctx, s)
	}
	if door != nil {
		door.Close()
	}
	serving.Wait()
	return clientErr, serverErr
}

// sessions returns both ends of an admitted session, which end with the test.
func (r *rig) sessions() (client, server fabric.Session) {
	clientErr, serverErr := r.meet(
		func(_ context.Context, s fabric.Session) error { client = s; return nil },
		func(ctx context.Context, s fabric.Session) error { server = s; return s.Admit(ctx) })
	require.NoError(r.t, errors.Join(clientErr, serverErr))
	r.t.Cleanup(client.Close)
	r.t.Cleanup(server.Close)
	return client, server
}

// step is one call of a set-up.
type step string

const (
	admit   step = "admit"
	send    step = "send"
	receive step = "receive"
	reserve step = "reserve"
	grant   step = "grant"
	attach  step = "attach"
)

// The calls that package handshake makes before Link.
var (
	clientSteps = []step{send, receive, reserve, receive, receive, attach, grant}
	serverSteps = []step{admit, receive, reserve, send, send, grant, receive, attach}
)

func follow(ctx context.Context, s fabric.Session, steps ...step) (err error) {
	var m fabric.Message
	for _, step := range steps {
		switch step {
		case admit:
			err = s.Admit(ctx)
		case send:
			err = s.Send(ctx, &m)
		case receive:
			err = s.Receive(ctx, &m)
		case reserve:
			err = s.Reserve(s.RingSize())
		case grant:
			err = s.Grant(ctx, &m)
		case attach:
			err = s.Attach()
		}
		if err != nil {
			return fmt.Errorf("%s: %w", step, err)
		}
	}
	return nil
}

// setUp tries a whole set-up. An end that fails is nil.
func (r *rig) setUp() (client, server *stream, err error) {
	half := func(end **stream, steps []step) func(context.Context, fabric.Session) error {
		return func(ctx context.Context, s fabric.Session) error {
			var link fabric.Link
			err := follow(ctx, s, steps...)
			if err == nil {
				link, err = s.Link(ctx)
			}
			if err != nil {
				s.Close()
				return err
			}
			*end = newStream(r.t, link)
			return nil
		}
	}
	clientErr, serverErr := r.meet(half(&client, clientSteps), half(&server, serverSteps))
	return client, server, errors.Join(clientErr, serverErr)
}

func (r *rig) streams() (client, server *stream) {
	client, server, err := r.setUp()
	require.NoError(r.t, err)
	return client, server
}

// stream is the least that reads and writes through a link.
type stream struct {
	fabric.Link
	out, in []byte
	writer  ringbuf.Writer
	reader  ringbuf.Reader
	spins   int // calls of Poll before each Park

	failed  chan struct{}
	err     error
	stalled time.Duration
}

func newStream(t *testing.T, link fabric.Link) *stream {
	s := &stream{Link: link, failed: make(chan struct{})}
	s.out, s.in = link.Rings()
	s.writer, s.reader = ringbuf.NewWriter(ringbuf.Size(len(s.out))), ringbuf.NewReader(ringbuf.Size(len(s.in)))
	link.Watch(func(err error, stalled time.Duration) {
		s.err, s.stalled = err, stalled
		close(s.failed) // a second call panics
		link.Wake(fabric.Reading)
		link.Wake(fabric.Writing)
	})
	t.Cleanup(func() {
		link.Stop()
		link.Free()
	})
	return s
}

func (s *stream) failure() error {
	select {
	case <-s.failed:
		return s.err
	default:
		return nil
	}
}

// await waits until the side's mark reaches until, or the link has failed.
func (s *stream) await(side fabric.Side, until ringbuf.Mark) error {
	if s.spins > 0 {
		s.Polling(true)
		for range s.spins {
			s.Poll(side)
		}
		s.Polling(false)
	}
	for s.Mark(side) < until {
		if err := s.failure(); err != nil {
			s.Stop()
			if s.Mark(side) < until {
				return err
			}
			break
		}
		s.Park(side, until)
	}
	return nil
}

func (s *stream) write(p []byte) error {
	for len(p) > 0 {
		if s.writer.Space().Length == 0 {
			err := s.await(fabric.Writing, ringbuf.At(s.writer.Credited()+1))
			if err = errors.Join(err, s.writer.Credit(s.Mark(fabric.Writing).Pos())); err != nil {
				return err
			}
		}
		n := copy(s.writer.Space().In(s.out), p)
		s.writer.Advance(n)
		s.Publish(ringbuf.At(s.writer.Written()))
		p = p[n:]
	}
	return nil
}

func (s *stream) closeWrite() { s.Publish(ringbuf.EndAt(s.writer.Written())) }

// writeAll writes p in ragged pieces and ends the stream.
func (s *stream) writeAll(p []byte) error {
	pieces := rand.New(rand.NewPCG(uint64(len(p)), 0))
	for len(p) > 0 {
		n := min(len(p), 1+pieces.IntN(1<<pieces.IntN(13)))
		if err := s.write(p[:n]); err != nil {
			return err
		}
		p = p[n:]
	}
	s.closeWrite()
	return nil
}

var errCorrupt = errors.New("the stream is not what was written")

// expect reads as many bytes as want has, and compares them.
func (s *stream) expect(want []byte) error {
	for len(want) > 0 {
		if s.reader.Data().Length == 0 {
			if s.reader.Arrived().Ended() {
				return errCorrupt
			}
			err := s.await(fabric.Reading, s.reader.Arrived()+1)
			if err = errors.Join(err, s.reader.Arrive(s.Mark(fabric.Reading))); err != nil {
				return err
			}
		}
		data := s.reader.Data().In(s.in)
		n := min(len(data), len(want))
		if !bytes.Equal(data[:n], want[:n]) {
			return errCorrupt
		}
		s.reader.Advance(n)
		s.Release(s.reader.Consumed())
		want = want[n:]
	}
	return nil
}

// expectAll is expect for the whole rest of the stream.
func (s *stream) expectAll(want []byte) error {
	if err := s.expect(want); err != nil {
		return err
	}
	end := ringbuf.EndAt(s.reader.Consumed())
	err := s.await(fabric.Reading, end)
	if err == nil && s.Mark(fabric.Reading) != end {
		return errCorrupt
	}
	return err
}

// exchange sends a payload each way at once. The first failure stops both
// links, as the notice on a lifeline would.
func exchange(a, b *stream, seed uint64, size int) error {
	var errs [4]error
	var calls, watchers tasks.Group
	done := make(chan struct{})
	for i, pair := range [2][2]*stream{{a, b}, {b, a}} {
		from, to, p := pair[0], pair[1], payload(2*seed+uint64(i), size+i)
		calls.Go(func() { errs[2*i] = from.writeAll(p) })
		calls.Go(func() { errs[2*i+1] = to.expectAll(p) })
		watchers.Go(func() {
			select {
			case <-from.failed:
				to.Link.(rc.Handler).Fail(from.err)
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
