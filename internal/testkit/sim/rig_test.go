package sim_test

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/sim"
)

const (
	depth  = 4
	inline = 48
	mtu    = 256
)

var (
	serverAddr = netip.MustParseAddrPort("10.0.0.2:7000")
	options    = rc.Options{AckTimeout: 250 * time.Millisecond}
)

// rig is a network of two devices.
type rig struct {
	t              *testing.T
	net            *sim.Network
	client, server *sim.Device
}

// onRig runs a test. It fails on a violation that the test has not taken.
func onRig(t *testing.T, seed uint64, test func(t *testing.T, r *rig)) {
	t.Helper()
	onLazyRig(t, seed, 0, test)
}

func onLazyRig(t *testing.T, seed uint64, laziness time.Duration, test func(t *testing.T, r *rig)) {
	t.Helper()
	t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
		n := sim.Start(t, sim.Config{Seed: seed, Inline: inline, MTU: mtu, Slowness: 5, GivesUp: true, Laziness: laziness})
		test(t, &rig{t, n, n.NewDevice(), n.NewDevice()})
	})
}

// end is a queue pair, its handler, and a page each to send from and to be written to.
type end struct {
	rc.QueuePair
	net             *sim.Network
	peer            *end
	out, in         []byte
	outKeys, inKeys rc.Keys
	destroy         func()

	mu          sync.Mutex
	completions []rc.Completion
	err         error
}

func (e *end) Complete(batch []rc.Completion) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.completions = append(e.completions, batch...)
}

func (e *end) Fail(err error) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.err = err
}

func (e *end) completed() []rc.Completion {
	e.mu.Lock()
	defer e.mu.Unlock()
	return slices.Clone(e.completions)
}

func (e *end) failure() error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return e.err
}

// write returns a request that copies the start of out to the peer's in.
func (e *end) write(size int) rc.Send {
	return rc.Send{Op: rc.OpWrite, Data: e.out[:size], Key: e.outKeys.Local, Remote: e.peer.inKeys.Addr, RemoteKey: e.peer.inKeys.Remote}
}

// notify returns a signalled, empty write with an immediate.
func notify(id rc.SendID) rc.Send {
	return rc.Send{Op: rc.OpWriteImmediate, Signal: true, ID: id, Immediate: uint32(id)}
}

func (e *end) post(sends ...rc.Send) error { return e.PostSends(sends) }

func scramble(mem []byte, seed uint64) {
	r := rand.NewPCG(seed, 0)
	for i := range mem {
		mem[i] = byte(r.Uint64())
	}
}

func (r *rig) page() []byte {
	mem, err := link.MapPages(os.Getpagesize())
	require.NoError(r.t, err)
	r.t.Cleanup(func() { link.UnmapPages(mem) })
	return mem
}

// adopt makes an end of a fresh queue pair, which is destroyed with the test.
func (r *rig) adopt(qp rc.QueuePair, err error) *end {
	require.NoError(r.t, err)
	e := &end{QueuePair: qp, net: r.net, out: r.page(), in: r.page(), destroy: sync.OnceFunc(qp.Destroy)}
	scramble(e.out, 1)
	r.t.Cleanup(e.destroy)
	return e
}

func (r *rig) resolve(addr netip.AddrPort) *end {
	return r.adopt(r.client.Resolve(r.t.Context(), netip.Addr{}, addr, options))
}

func (r *rig) create(e *end) *end {
	limits, err := e.Create(rc.Depth{Send: depth, Receive: depth}, e)
	require.NoError(r.t, err)
	require.Equal(r.t, rc.Limits{Inline: inline, MTU: mtu, Atomics: true}, limits)
	e.outKeys, err = e.Register(e.out, rc.LocalAccess)
	require.NoError(r.t, err)
	e.inKeys, err = e.Register(e.in, rc.RemoteWrite)
	require.NoError(r.t, err)
	return e
}

func (r *rig) listen(addr netip.AddrPort, v6Only bool) rc.Listener {
	l, err := r.server.Listen(addr, v6Only, options)
	require.NoError(r.t, err)
	r.t.Cleanup(l.Close)
	return l
}

// requireAnswer sends a connection request, and requires that it fails with the code.
func (r *rig) requireAnswer(code reason.Code, addr netip.AddrPort) {
	r.t.Helper()
	patience := time.Minute
	if code == reason.NoAnswer {
		patience = 50 * time.Millisecond
	}
	ctx, cancel := context.WithTimeout(r.t.Context(), patience)
	defer cancel()
	requireCode(r.t, code, r.create(r.resolve(addr)).Establish(ctx, nil))
}

// connect returns two connected ends without receives.
func (r *rig) connect() (a, b *end) {
	l := r.listen(serverAddr, false)
	defer l.Close()
	a = r.create(r.resolve(serverAddr))
	var dialing tasks.Group
	dialing.Go(func() { assert.NoError(r.t, a.Establish(r.t.Context(), nil)) })
	b = r.create(r.adopt(l.Accept()))
	require.NoError(r.t, b.Establish(r.t.Context(), nil))
	dialing.Wait()
	a.peer, b.peer = b, a
	return a, b
}

// ready is connect with full receive queues.
func (r *rig) ready() (a, b *end) {
	a, b = r.connect()
	require.NoError(r.t, a.PostReceives(depth, nil, 0))
	require.NoError(r.t, b.PostReceives(depth, nil, 0))
	return a, b
}

// requireViolation requires that this rule has been broken, and no other.
func (r *rig) requireViolation(rule sim.Rule) {
	r.t.Helper()
	violations := r.net.TakeViolations()
	require.NotEmpty(r.t, violations)
	for _, v := range violations {
		require.Equal(r.t, rule, v.Rule, v.Detail)
	}
}

func requireCode(t *testing.T, code reason.Code, err error) {
	t.Helper()
	var why *reason.Error
	require.ErrorAs(t, err, &why)
	require.Equal(t, code, why.Code, "%v", err)
}
