package background

import (
	"context"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestMain(m *testing.M) { lab.Main(m, map[string]lab.Role{"node": nodeRole}) }

// plain stands for package net among the modes.
const plain rdmanet.Upgrade = "plain"

type verb string

const (
	listen   verb = "listen"
	inherit  verb = "inherit" // the socket that From names
	accept   verb = "accept"
	unlisten verb = "unlisten"
	dial     verb = "dial"
	finish   verb = "finish" // waits for the streams to end, and forgets them
	drain    verb = "drain"
	resume   verb = "resume"
	look     verb = "look"
)

// order is one request to a node, which answers with its state.
type order struct {
	Do      verb
	Mode    rdmanet.Upgrade
	Addr    netip.AddrPort
	Shared  bool // SO_REUSEPORT
	From    descriptor
	Streams int
	Seed    uint64
}

type descriptor struct{ Process, Number int }

type state struct {
	Socket        descriptor // of the listener
	Streams       []streamState
	Read, Written uint64 // on RDMA, since the last finish
}

type streamState struct {
	Local     string
	Rounds    uint64
	Transport rdmanet.Transport
	Code      rdmanet.ReasonCode
	Reason    string
	Returns   int
}

type stream struct {
	net.Conn
	rounds atomic.Uint64
}

// node is a process that dials or accepts streams, and keeps them busy. It exits if a
// byte is wrong, missing or added.
type node struct {
	socket   descriptor
	listener net.Listener
	before   state // at the last finish
	stopping atomic.Bool
	running  sync.WaitGroup

	mu      sync.Mutex
	streams []*stream
}

func nodeRole([]string) error {
	var n node
	for in := json.NewDecoder(os.Stdin); in.More(); {
		var o order
		if err := in.Decode(&o); err != nil {
			return err
		}
		if err := n.obey(o); err != nil {
			return fmt.Errorf("%+v: %w", o, err)
		}
		if err := json.NewEncoder(os.Stdout).Encode(n.state()); err != nil {
			return err
		}
	}
	return nil
}

func (n *node) obey(o order) error {
	switch o.Do {
	case listen, inherit:
		return n.listen(o)
	case accept:
		go func(l net.Listener) {
			for c, err := l.Accept(); err == nil; c, err = l.Accept() {
				n.run(c, (*stream).serve)
			}
		}(n.listener)
	case unlisten:
		return n.listener.Close()
	case dial:
		return n.dial(o)
	case finish:
		n.stopping.Store(true)
		n.running.Wait()
		n.stopping.Store(false)
		n.mu.Lock()
		defer n.mu.Unlock()
		now := rdmanet.Stats().Transports[rdmanet.RDMA]
		n.streams, n.before = nil, state{Read: now.BytesRead, Written: now.BytesWritten}
	case drain:
		rdmanet.Drain(rdmanet.RDMA)
	case resume:
		rdmanet.Resume(rdmanet.RDMA)
	case look:
	}
	return nil
}

func (n *node) listen(o order) error {
	l, err := o.socket()
	if err != nil {
		return err
	}
	raw, err := l.(*net.TCPListener).SyscallConn()
	if err != nil {
		return err
	}
	if n.listener = l; o.Mode != plain {
		if err := os.Setenv("RDMANET_UPGRADE", string(o.Mode)); err != nil {
			return err
		}
		n.listener = rdmanet.Wrap(l)
	}
	return raw.Control(func(fd uintptr) { n.socket = descriptor{os.Getpid(), int(fd)} })
}

func (o order) socket() (net.Listener, error) {
	if o.Do == inherit {
		return o.From.listener()
	}
	lc := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		if o.Shared {
			_ = raw.Control(func(fd uintptr) { err = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) })
		}
		return err
	}}
	return lc.Listen(context.Background(), "tcp", fmt.Sprint(":", o.Addr.Port()))
}

// listener shares another node's socket, as a child that inherits it does.
func (d descriptor) listener() (net.Listener, error) {
	process, err := unix.PidfdOpen(d.Process, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(process)
	fd, err := unix.PidfdGetfd(process, d.Number, 0)
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), "listener")
	defer file.Close()
	return net.FileListener(file)
}

func (n *node) dial(o order) error {
	connect := (&rdmanet.Dialer{Config: rdmanet.Config{Upgrade: o.Mode}}).Dial
	if o.Mode == plain {
		connect = net.Dial
	}
	for i := range o.Streams {
		c, err := connect("tcp", o.Addr.String())
		if err != nil {
			return err
		}
		n.run(c, func(s *stream) error {
			return s.ask(rand.New(rand.NewPCG(o.Seed, uint64(i))), time.Duration(o.Streams)*roundPause, &n.stopping)
		})
	}
	return nil
}

func (n *node) run(c net.Conn, talk func(*stream) error) {
	s := &stream{Conn: c}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.streams = append(n.streams, s)
	n.running.Add(1)
	go func() {
		defer n.running.Done()
		if err := errors.Join(talk(s), s.Close()); err != nil {
			fmt.Fprintf(os.Stderr, "%v, round %d: %v\n", s.LocalAddr(), s.rounds.Load(), err)
			os.Exit(1)
		}
	}()
}

// In a round the dialer sends a seed and its payload, and gets the next seed's payload.
const (
	leastPayload = 2 << 10
	roundPause   = 25 * time.Millisecond // for each stream of a dial, so that a crowd leaves time for set-up
)

func payload(seed uint64) testnet.Payload {
	return testnet.Payload{Seed: seed, Size: leastPayload + int(seed%(8<<10))}
}

// send makes so many calls on TCP that the stream is busy however slow the machine is.
func (s *stream) send(seed uint64) error {
	p := payload(seed)
	if rdmanet.Inspect(s.Conn).Transport == rdmanet.RDMA {
		return p.Send(s.Conn)
	}
	for piece := range slices.Chunk(p.Bytes(), p.Size/30) {
		if _, err := s.Write(piece); err != nil {
			return err
		}
	}
	return nil
}

func (s *stream) ask(seeds *rand.Rand, pause time.Duration, stopping *atomic.Bool) error {
	for ; !stopping.Load(); time.Sleep(pause) {
		seed := seeds.Uint64()
		if err := binary.Write(s.Conn, binary.BigEndian, seed); err != nil {
			return err
		}
		if err := s.send(seed); err != nil {
			return err
		}
		if err := payload(seed + 1).Verify(s.Conn); err != nil {
			return err
		}
		s.rounds.Add(1)
	}
	if err := s.Conn.(rdmanet.Conn).CloseWrite(); err != nil {
		return err
	}
	return testnet.Payload{}.VerifyAll(s.Conn)
}

func (s *stream) serve() error {
	for {
		var seed uint64
		if err := binary.Read(s.Conn, binary.BigEndian, &seed); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		if err := payload(seed).Verify(s.Conn); err != nil {
			return err
		}
		if err := s.send(seed + 1); err != nil {
			return err
		}
		s.rounds.Add(1)
	}
}

func (n *node) state() state {
	n.mu.Lock()
	defer n.mu.Unlock()
	now := rdmanet.Stats().Transports[rdmanet.RDMA]
	all := state{Socket: n.socket, Read: now.BytesRead - n.before.Read, Written: now.BytesWritten - n.before.Written}
	for _, s := range n.streams {
		info := rdmanet.Inspect(s.Conn)
		all.Streams = append(all.Streams, streamState{
			s.LocalAddr().String(), s.rounds.Load(), info.Transport, info.Code, fmt.Sprint(info.Reason), info.Returns,
		})
	}
	return all
}
