package setup

import (
	"context"
	"errors"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/fallback"
	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/testkit/sim"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/ledger"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/listener"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/ringbuf"
)

func TestMain(m *testing.M) {
	lab.Main(m, map[string]lab.Role{"squat": squatRole, "announce": announceRole, "echo": echoRole})
}

// brief is a set-up timeout that a test means to run into.
const brief = 300 * time.Millisecond

// side is a fabric whose sessions a test can disturb. Set the fields before the
// session begins.
type side struct {
	fabric.Fabric
	settings *settings.Settings
	knocks   atomic.Int32

	redirect func(*fabric.Target)
	// send sees the nth message of a session, from 1, before it goes.
	send func(nth int, m *fabric.Message) error
	// deafAt makes the nth Receive wait until its context ends.
	deafAt                int
	reserveErr, attachErr error
	// checkRoute replaces the verdict on a connection's route.
	checkRoute func() error
}

func (s *side) Knock(ctx context.Context, t fabric.Target, config *settings.Settings) (fabric.Session, error) {
	s.knocks.Add(1)
	if s.redirect != nil {
		s.redirect(&t)
	}
	inner, err := s.Fabric.Knock(ctx, t, config)
	if err != nil {
		return nil, err
	}
	return &session{Session: inner, side: s}, nil
}

func (s *side) Open(b fabric.Binding, config *settings.Settings) (fabric.Door, error) {
	inner, err := s.Fabric.Open(b, config)
	if err != nil {
		return nil, err
	}
	return door{inner, s}, nil
}

type door struct {
	fabric.Door
	side *side
}

func (d door) Accept() (fabric.Session, error) {
	inner, err := d.Door.Accept()
	if err != nil {
		return nil, err
	}
	return &session{Session: inner, side: d.side}, nil
}

type session struct {
	fabric.Session
	side           *side
	sent, received int
}

func (s *session) tamper(m *fabric.Message) error {
	if s.sent++; s.side.send != nil {
		return s.side.send(s.sent, m)
	}
	return nil
}

func (s *session) Send(ctx context.Context, m *fabric.Message) error {
	if err := s.tamper(m); err != nil {
		return err
	}
	return s.Session.Send(ctx, m)
}

func (s *session) Grant(ctx context.Context, m *fabric.Message) error {
	if err := s.tamper(m); err != nil {
		return err
	}
	return s.Session.Grant(ctx, m)
}

func (s *session) Receive(ctx context.Context, m *fabric.Message) error {
	if s.received++; s.received == s.side.deafAt {
		<-ctx.Done()
		return ctx.Err()
	}
	return s.Session.Receive(ctx, m)
}

func (s *session) Reserve(size ringbuf.Size) error {
	if s.side.reserveErr != nil {
		return s.side.reserveErr
	}
	return s.Session.Reserve(size)
}

func (s *session) CheckRoute(tcp *net.TCPConn) error {
	if s.side.checkRoute != nil {
		return s.side.checkRoute()
	}
	return s.Session.CheckRoute(tcp)
}

func (s *session) Attach() error {
	if s.side.attachErr != nil {
		return s.side.attachErr
	}
	return s.Session.Attach()
}

// rig is a dialer and a listener on one kind of fabric.
type rig struct {
	t              *testing.T
	client, server *side
	network        *sim.Network // nil on shared memory
	dialer         *fallback.Dialer
	base           net.Dialer
	listener       *listener.Listener
}

func newRig(t *testing.T, client, server fabric.Fabric) *rig {
	r := &rig{t: t, client: &side{Fabric: client}, server: &side{Fabric: server}}
	for _, s := range []*side{r.client, r.server} {
		s.settings = testnet.SimSettings()
		s.settings.Transports = transport.All
	}
	r.dialer = &fallback.Dialer{Fabrics: []fabric.Fabric{r.client}, Ledger: ledger.Process}
	return r
}

func shmRig(t *testing.T) *rig {
	leak.Check(t)
	return newRig(t, shm.Fabric{}, shm.Fabric{})
}

func simRig(t *testing.T) *rig { return simRigWith(t, sim.Seeded(uint64(len(t.Name())))) }

func simRigWith(t *testing.T, config sim.Config) *rig {
	leak.Check(t)
	network := sim.Start(t, config)
	r := newRig(t, testnet.SimTransport(network.NewDevice()), testnet.SimTransport(network.NewDevice()))
	r.network = network
	return r
}

func onBothFabrics(t *testing.T, test func(*testing.T, *rig)) {
	t.Run("shm", func(t *testing.T) { test(t, shmRig(t)) })
	t.Run("sim", func(t *testing.T) { test(t, simRig(t)) })
}

func (r *rig) listen() { r.listenWith(new(net.ListenConfig)) }

func (r *rig) listenWith(lc *net.ListenConfig) { r.listenAt(lc, "127.0.0.1:0") }

func (r *rig) listenAt(lc *net.ListenConfig, address string) {
	l, err := lc.Listen(r.t.Context(), "tcp", address)
	require.NoError(r.t, err)
	r.listener = listener.New(l.(*net.TCPListener), listener.Config{
		Fabrics: []fabric.Fabric{r.server}, Settings: r.server.settings, Ledger: ledger.Process,
	})
	r.t.Cleanup(func() { _ = r.listener.Close() })
}

func (r *rig) keep(c net.Conn, err error) net.Conn {
	r.t.Helper()
	require.NoError(r.t, err)
	r.t.Cleanup(func() { _ = c.Close() })
	return c
}

func (r *rig) dial(address string) net.Conn {
	r.t.Helper()
	return r.keep(r.dialer.Dial(r.t.Context(), &r.base, r.client.settings, "tcp", address))
}

func (r *rig) accept() net.Conn {
	r.t.Helper()
	require.NoError(r.t, r.listener.SetDeadline(time.Now().Add(testnet.Patience)))
	return r.keep(r.listener.Accept())
}

// connect requires a connection that carries its bytes and no others, and that
// nothing else reaches Accept. It returns what each side says of it.
func (r *rig) connect() (client, server rdmanet.Info) {
	r.t.Helper()
	return r.requireWorks(r.dial(r.listener.Addr().String()))
}

func (r *rig) requireWorks(dialed net.Conn) (client, server rdmanet.Info) {
	r.t.Helper()
	accepted := r.accept()
	requireExchange(r.t, dialed, accepted)
	r.requireNothingToAccept()
	return rdmanet.Inspect(dialed), rdmanet.Inspect(accepted)
}

func (r *rig) requireAccelerated() {
	r.t.Helper()
	client, server := r.connect()
	require.Equal(r.t, r.client.Transport().String(), client.Transport.String(), client.Reason)
	require.Equal(r.t, client.Transport, server.Transport, server.Reason)
}

// requireFallback is connect for a connection that must be plain for a reason.
func (r *rig) requireFallback(onClient, onServer rdmanet.ReasonCode) {
	r.t.Helper()
	client, server := r.connect()
	assert.Equal(r.t, onClient, client.Code, client.Reason)
	assert.Equal(r.t, onServer, server.Code, server.Reason)
}

func (r *rig) requireNothingToAccept() {
	r.t.Helper()
	require.NoError(r.t, r.listener.SetDeadline(time.Now().Add(20*time.Millisecond)))
	_, err := r.listener.Accept()
	require.ErrorIs(r.t, err, os.ErrDeadlineExceeded)
}

// knock opens a session by hand.
func (r *rig) knock() fabric.Session {
	r.t.Helper()
	route, err := sock.Route(sock.AddrPort(r.listener.Addr()))
	require.NoError(r.t, err)
	s, err := r.client.Knock(r.t.Context(), route, r.client.settings)
	require.NoError(r.t, err)
	return s
}

// announceAndConnect does a dialer's first steps by hand, and no more.
func (r *rig) announceAndConnect() net.Conn {
	r.t.Helper()
	return r.connectAfter(func(ends fabric.Ends) { r.announce(ends) })
}

// requireExchange sends a whole stream each way.
func requireExchange(t *testing.T, a, b net.Conn) {
	t.Helper()
	var calls errgroup.Group
	for i, ends := range [][2]net.Conn{{a, b}, {b, a}} {
		payload := testnet.Payload{Seed: uint64(i), Size: 9000 + i}
		require.NoError(t, ends[0].SetDeadline(time.Now().Add(testnet.Patience)))
		calls.Go(func() error { return errors.Join(payload.Send(ends[0]), ends[0].(rdmanet.Conn).CloseWrite()) })
		calls.Go(func() error { return payload.VerifyAll(ends[1]) })
	}
	require.NoError(t, calls.Wait())
}
