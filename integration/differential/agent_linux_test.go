package differential

import (
	"context"
	"encoding/gob"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"runtime"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/process"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// Requests that are not steps of a program.
const (
	opListen op = "Listen"
	opDial   op = "Dial"
	opAccept op = "Accept"
	opStacks op = "Stacks"
	opChat   op = "Chat" // the argument is how many bytes to exchange, one at a time
)

// stack says what an end runs on.
type stack struct {
	// Transport is what rdmanet may use beside TCP, and what Drain drains.
	Transport rdmanet.Transport
	// Plain means package net.
	Plain      bool
	Background bool
}

type request struct {
	ID     int
	Step   step
	Offset int

	// For Listen, Dial and Accept.
	Stack   stack
	Ring    int
	Seed    uint64
	Address string
}

type reply struct {
	ID     int
	Result result
	Text   string // the listener's address, or stacks
	// A new connection's transport. Text then has the reason for TCP.
	Transport rdmanet.Transport
}

// agent serves the requests for one end of one connection after another.
type agent struct {
	reply func(reply)
	// network, if not nil, stands in for the request's stack.
	network *testnet.Network
	wrap    func(rdmanet.Conn) rdmanet.Conn

	mu       sync.Mutex // held in set-up, and to read what that has made
	stack    stack
	listener net.Listener
	caller   *caller
}

// serve answers a request, and does not wait for that.
func (a *agent) serve(q request) {
	go func() {
		r := reply{ID: q.ID, Result: result{Kind: kindOK}}
		switch q.Step.Op {
		case opExit:
			os.Exit(0)
		case opStacks:
			buf := make([]byte, 64*kiB)
			r.Text = string(buf[:runtime.Stack(buf, true)])
		case opListen, opDial, opAccept:
			if err := a.setUp(q, &r); err != nil {
				r.Result.Kind = kind(err.Error())
			}
		default:
			a.mu.Lock()
			c, s := a.caller, a.stack
			a.mu.Unlock()
			switch {
			case q.Step.Op == opChat:
				if err := chat(c.bare, q.Step.Arg); err != nil {
					r.Result.Kind = kind(err.Error())
				}
				info := rdmanet.Inspect(c.bare)
				r.Transport, r.Text = info.Transport, fmt.Sprint(info.Reason)
			case !slices.Contains(libraryOps, q.Step.Op):
				r.Result = c.call(q.Step, q.Offset)
			case !s.Plain:
				force(q.Step, s.Transport)
			}
		}
		a.reply(r)
	}()
}

func chat(c net.Conn, rounds int) error {
	for i := range byte(rounds) {
		var got [1]byte
		if _, err := c.Write([]byte{i}); err != nil {
			return err
		}
		if _, err := io.ReadFull(c, got[:]); err != nil || got[0] != i {
			return fmt.Errorf("byte %d of the chat is %d: %w", i, got[0], err)
		}
	}
	return nil
}

func (a *agent) setUp(q request, r *reply) error {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.stack = q.Stack
	process.Rings.SetLimit(ampleMemory)
	n := a.networkOf(q)
	var c net.Conn
	var err error
	switch q.Step.Op {
	case opListen:
		if a.listener, err = n.Listen("tcp", q.Address); err != nil {
			return err
		}
		r.Text = a.listener.Addr().String()
		return nil
	case opDial:
		c, err = n.Dial(context.Background(), "tcp", q.Address)
	default:
		l := a.listener
		defer l.Close()
		// Without a dial, Accept would wait for ever.
		defer time.AfterFunc(testnet.Patience, func() { _ = l.Close() }).Stop()
		c, err = l.Accept()
	}
	if err != nil {
		return err
	}
	conn, ok := c.(rdmanet.Conn)
	if !ok {
		_ = c.Close()
		return fmt.Errorf("%T is not an rdmanet.Conn", c)
	}
	if a.wrap != nil {
		conn = a.wrap(conn)
	}
	s := q.Step.Side
	a.caller = &caller{conn: conn, bare: c, out: stream(2*q.Seed) + stream(s), in: stream(2*q.Seed) + stream(s.other())}
	r.Transport, r.Text = n.TransportOf(c), fmt.Sprint(rdmanet.Inspect(c).Reason)
	return nil
}

func (a *agent) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.caller != nil {
		_ = a.caller.conn.Close()
	}
}

func (a *agent) networkOf(q request) testnet.Network {
	switch {
	case a.network != nil:
		return *a.network
	case q.Stack.Plain:
		return testnet.Plain()
	}
	config := testnet.Config(q.Stack.Transport)
	if config.RingSize = q.Ring; q.Stack.Background {
		config.Upgrade = rdmanet.UpgradeBackground
	}
	return testnet.Network{
		Dial: (&rdmanet.Dialer{Config: config}).DialContext,
		Listen: func(network, address string) (net.Listener, error) {
			return (&rdmanet.ListenConfig{Config: config}).Listen(context.Background(), network, address)
		},
		TransportOf: func(c net.Conn) rdmanet.Transport { return rdmanet.Inspect(c).Transport },
	}
}

// servePeer is the peer process. It takes requests on a plain TCP connection to the test.
func servePeer(args []string) error {
	control, err := net.Dial("tcp", args[0])
	if err != nil {
		return err
	}
	var mu sync.Mutex
	encoder, decoder := gob.NewEncoder(control), gob.NewDecoder(control)
	a := &agent{reply: func(r reply) {
		mu.Lock()
		defer mu.Unlock()
		_ = encoder.Encode(r) // the decoder fails too
	}}
	for {
		var q request
		if err := decoder.Decode(&q); err != nil {
			return err
		}
		a.serve(q)
	}
}

// peer is the test's handle on a peer process.
type peer struct {
	*lab.Process
	scope   *scope
	control net.Conn
	encoder *gob.Encoder
	// replies is closed when the process has gone. It has room for all that a run leaves unread.
	replies chan reply
}

func startPeer(t testing.TB, here, there lab.Host) *peer {
	l, err := net.ListenTCP("tcp", net.TCPAddrFromAddrPort(netip.AddrPortFrom(here.Addr(), 0)))
	require.NoError(t, err)
	defer l.Close()
	require.NoError(t, l.SetDeadline(time.Now().Add(testnet.Patience)))
	p := &peer{scope: &scope{TB: t}, replies: make(chan reply, 64)}
	p.Process = there.Start(p.scope, "peer", lab.Options{
		Args: []string{l.Addr().String()},
		Env:  []string{"GORACE=atexit_sleep_ms=0"},
	})
	if p.control, err = l.Accept(); err != nil {
		p.scope.end()
		t.Fatalf("the peer process did not call: %v\n%s", err, p.Stderr())
	}
	p.encoder = gob.NewEncoder(p.control)
	go func() {
		defer close(p.replies)
		for decoder := gob.NewDecoder(p.control); ; {
			var r reply
			if decoder.Decode(&r) != nil {
				return
			}
			p.replies <- r
		}
	}()
	return p
}

// serve sends a request. If the process has gone, the end of its replies shows that.
func (p *peer) serve(q request) { _ = p.encoder.Encode(q) }

// end kills the process, and returns what the lab has to say against it, such as a data race.
func (p *peer) end() string {
	complaints := p.scope.end()
	_ = p.control.Close()
	if complaints != "" {
		complaints += p.Stderr()
	}
	return complaints
}

// scope gives the test equipment a life shorter than the test's, and collects its
// errors, so that they count against one program.
type scope struct {
	testing.TB
	cleanups []func()

	mu     sync.Mutex
	errors string
}

func (s *scope) Cleanup(f func()) { s.cleanups = append(s.cleanups, f) }

func (s *scope) Error(args ...any) { s.Errorf("%s", fmt.Sprint(args...)) }

func (s *scope) Errorf(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.errors += fmt.Sprintf(format, args...) + "\n"
}

func (s *scope) end() string {
	for i := len(s.cleanups) - 1; i >= 0; i-- {
		s.cleanups[i]()
	}
	s.cleanups = nil
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.errors
}
