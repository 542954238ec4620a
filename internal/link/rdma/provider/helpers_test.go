package provider

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"net/netip"
	"os"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/budget"
	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
)

const (
	port       = 7471
	patience   = 30 * time.Second
	bufferSize = 128 << 10
	grantSize  = 12
)

var depth = rc.Depth{Send: 64, Receive: 64}

func at(addr netip.Addr) netip.AddrPort { return netip.AddrPortFrom(addr, port) }

// newProvider skips without a device, and checks for leaks at cleanup.
func newProvider(t *testing.T) (*Provider, netip.Addr) {
	t.Helper()
	addr := lab.RequireRDMA(t)
	leak.Check(t)
	p := New(budget.Pinned(settings.GiB))
	t.Cleanup(func() {
		used, _ := p.budget.Usage()
		assert.Zero(t, used, "pinned memory still on the account")
	})
	return p, addr
}

func requireCode(t *testing.T, want reason.Code, err error) {
	t.Helper()
	var why *reason.Error
	require.ErrorAs(t, err, &why, "want a reason with the code %s, got %v", want, err)
	require.Equal(t, want, why.Code, "%v", err)
}

// end is one side of a test connection. Its memory has a buffer that the peer
// writes, one to send from, and a page for the two grants.
type end struct {
	rc.QueuePair
	intro          []byte // sent with the request
	limits         rc.Limits
	mem            []byte
	in, out, notes []byte
	keys, peer     rc.Keys
	completions    chan rc.Completion
	count          atomic.Pointer[atomic.Int64] // if set, completions are only counted
	failure        chan error
	polls          bool // next calls Poll
	close          func()
}

func newEnd(qp rc.QueuePair) *end {
	e := &end{QueuePair: qp, completions: make(chan rc.Completion, 1024), failure: make(chan error, 1)}
	e.close = sync.OnceFunc(func() {
		qp.Destroy()
		link.UnmapPages(e.mem)
	})
	return e
}

func (e *end) slot() *cqSlot { return e.QueuePair.(*queuePair).slot }

func (e *end) Complete(batch []rc.Completion) {
	if count := e.count.Load(); count != nil {
		count.Add(int64(len(batch)))
		return
	}
	for _, c := range batch {
		e.completions <- c
	}
}

func (e *end) Fail(err error) {
	select {
	case e.failure <- err:
	default:
	}
}

// open connects and exchanges keys, on either side.
func (e *end) open(ctx context.Context) error {
	if err := e.prepare(); err != nil {
		e.Reject(reason.Of(err).Code)
		return err
	}
	if err := e.Establish(ctx, e.intro); err != nil {
		return err
	}
	grant := e.notes[grantSize : 2*grantSize]
	binary.BigEndian.PutUint64(grant, uint64(e.keys.Addr))
	binary.BigEndian.PutUint32(grant[8:], uint32(e.keys.Remote))
	if err := e.PostSends([]rc.Send{{Op: rc.OpSend, Signal: true, Data: grant, Key: e.keys.Local}}); err != nil {
		return err
	}
	var early []rc.Completion // the peer's first write can overtake the completion of the grant
	for due := 2; due > 0; {
		switch c, err := e.next(); {
		case err != nil:
			return err
		case c == rc.Completion{Event: rc.Sent}, c == rc.Completion{Event: rc.Message, Length: grantSize}:
			due--
		default:
			early = append(early, c)
		}
	}
	e.Complete(early)
	e.peer = rc.Keys{Addr: rc.RemoteAddr(binary.BigEndian.Uint64(e.notes)), Remote: rc.RemoteKey(binary.BigEndian.Uint32(e.notes[8:]))}
	return nil
}

func (e *end) prepare() (err error) {
	if e.limits, err = e.Create(depth, e); err != nil {
		return err
	}
	if e.mem, err = link.MapPages(2*bufferSize + os.Getpagesize()); err != nil {
		return err
	}
	e.in, e.out, e.notes = e.mem[:bufferSize], e.mem[bufferSize:2*bufferSize], e.mem[2*bufferSize:]
	if e.keys, err = e.Register(e.mem, rc.RemoteWrite); err != nil {
		return err
	}
	if err := e.PostReceives(1, e.notes[:grantSize], e.keys.Local); err != nil {
		return err
	}
	return e.PostReceives(depth.Receive-1, nil, 0)
}

// next waits for a completion without polling, unless e.polls is set.
func (e *end) next() (rc.Completion, error) {
	for deadline := time.Now().Add(patience); e.polls && len(e.completions) == 0 && time.Now().Before(deadline); {
		e.Poll()
		time.Sleep(time.Millisecond)
	}
	e.Waiting(true)
	defer e.Waiting(false)
	select {
	case c := <-e.completions:
		return c, nil
	case err := <-e.failure:
		return rc.Completion{}, err
	case <-time.After(patience):
		return rc.Completion{}, os.ErrDeadlineExceeded
	}
}

// write returns a request that puts data at the start of the peer's buffer,
// with its length as the immediate.
func (e *end) write(data []byte) rc.Send {
	return rc.Send{
		Op: rc.OpWriteImmediate, Signal: true, Inline: len(data) > 0 && len(data) <= e.limits.Inline,
		Data: data, Key: e.keys.Local, Remote: e.peer.Addr, RemoteKey: e.peer.Remote, Immediate: uint32(len(data)),
	}
}

// echo writes back all that arrives, until the connection fails.
func (e *end) echo() error {
	for {
		c, err := e.next()
		if err == nil && c.Event == rc.Immediate {
			reply := e.out[:copy(e.out, e.in[:c.Immediate])]
			err = errors.Join(e.PostReceives(1, nil, 0), e.PostSends([]rc.Send{e.write(reply)}))
		}
		if err != nil {
			return err
		}
	}
}

// roundTrip has the peer echo a payload.
func (e *end) roundTrip(p payload) error {
	want := p.Bytes()
	send := e.write(e.out[:copy(e.out, want)])
	send.ID = rc.SendID(p.Seed)
	if err := e.PostSends([]rc.Send{send}); err != nil {
		return err
	}
	for range 2 {
		c, err := e.next()
		if err != nil {
			return err
		}
		if c != (rc.Completion{Event: rc.Sent, ID: send.ID}) && c != (rc.Completion{Event: rc.Immediate, Immediate: uint32(p.Size)}) {
			return fmt.Errorf("%+v: unexpected %+v", p, c)
		}
	}
	if !bytes.Equal(want, e.in[:p.Size]) {
		return fmt.Errorf("%+v came back changed", p)
	}
	return e.PostReceives(1, nil, 0)
}

func dial(p *Provider, remote netip.AddrPort, o rc.Options) (*end, error) {
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	return dialContext(ctx, p, remote, o)
}

func dialContext(ctx context.Context, p *Provider, remote netip.AddrPort, o rc.Options) (*end, error) {
	qp, err := p.Resolve(ctx, netip.Addr{}, remote, o)
	if err != nil {
		return nil, err
	}
	e := newEnd(qp)
	if err := e.open(ctx); err != nil {
		e.close()
		return nil, err
	}
	return e, nil
}

// try dials, has a payload echoed, and hangs up.
func try(p *Provider, remote netip.AddrPort, o rc.Options) error {
	e, err := dial(p, remote, o)
	if err != nil {
		return err
	}
	defer e.close()
	return e.roundTrip(payload{Seed: 1, Size: 9000})
}

// serve echoes on all connections. It returns the error of Accept once they have ended.
func serve(l rc.Listener) error {
	var served tasks.Group
	defer served.Wait()
	for {
		qp, err := l.Accept()
		if err != nil {
			return err
		}
		served.Go(func() {
			e := newEnd(qp)
			defer e.close()
			if e.open(context.Background()) == nil {
				_ = e.echo()
			}
		})
	}
}

func listen(t *testing.T, p *Provider, local netip.AddrPort, v6Only bool, o rc.Options) rc.Listener {
	t.Helper()
	l, err := p.Listen(local, v6Only, o)
	require.NoError(t, err)
	t.Cleanup(l.Close)
	return l
}

// startEcho serves l in this process until cleanup.
func startEcho(t *testing.T, l rc.Listener) {
	var done tasks.Group
	done.Go(func() { _ = serve(l) })
	t.Cleanup(func() {
		l.Close()
		done.Wait()
	})
}

// connect returns both ends of a connection within this process.
func connect(t *testing.T, p *Provider, l rc.Listener, remote netip.AddrPort) (client, server *end) {
	t.Helper()
	accepted := make(chan error, 1)
	go func() {
		qp, err := l.Accept()
		if err == nil {
			server = newEnd(qp)
			err = server.open(t.Context())
		}
		accepted <- err
	}()
	client, err := dial(p, remote, rc.Options{})
	require.NoError(t, err)
	t.Cleanup(client.close)
	require.NoError(t, <-accepted)
	t.Cleanup(server.close)
	return client, server
}

// payload names seeded bytes. Package testnet has the like, but imports this one.
type payload struct {
	Seed uint64
	Size int
}

func (p payload) Bytes() []byte {
	var seed [32]byte
	binary.LittleEndian.PutUint64(seed[:], p.Seed)
	b := make([]byte, p.Size)
	_, _ = rand.NewChaCha8(seed).Read(b)
	return b
}
