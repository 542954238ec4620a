package deployments

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"net/rpc"
	"os"
	"runtime"
	"sync"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

const nodeVariable = "DEPLOYMENTS_NODE"

func TestMain(m *testing.M) {
	if os.Getenv(nodeVariable) == "" {
		lab.Main(m, nil)
	}
	if err := rpc.Register(new(Node)); err != nil {
		panic(err)
	}
	rpc.ServeConn(pipes{os.Stdin, os.Stdout})
}

type pipes struct {
	io.Reader
	io.WriteCloser
}

// Node is a process that listens and dials as a test tells it to.
//
// Both directions of every stream begin with the same greeting. Then each request names a
// payload and carries it, and each reply has the server's process id and another payload.
type Node struct {
	mu        sync.Mutex
	listeners []net.Listener
	dialed    []net.Conn
	accepted  []net.Conn
	faults    []string
}

var greeting = testnet.Payload{Seed: 64, Size: 64}.Bytes()

type request struct{ Seed, Size uint64 }

// None stands for no argument, or no result.
type None struct{}

// Option is a socket option.
type Option struct{ Level, Name, Value int }

// Socket says how to make a listener or a connection.
type Socket struct {
	Address   string
	Plain     bool // by package net
	Options   []Option
	Namespace string // the file of one that is not the process's
	Inherited int    // a listener's descriptor
	Wrapper   Wrapper
	From      string // a dialer's address
	BindPort  int    // on 127.0.0.1, in a dialer's Control
	Silent    bool   // the dialer leaves the greeting to Greet
}

func (s Socket) control(_, _ string, raw syscall.RawConn) (err error) {
	closed := raw.Control(func(fd uintptr) {
		for _, o := range s.Options {
			err = errors.Join(err, unix.SetsockoptInt(int(fd), o.Level, o.Name, o.Value))
		}
		if s.BindPort != 0 {
			err = errors.Join(err, unix.Bind(int(fd), &unix.SockaddrInet4{Addr: [4]byte{127, 0, 0, 1}, Port: s.BindPort}))
		}
	})
	return errors.Join(closed, err)
}

// within calls f on a thread in the socket's namespace. That thread ends afterwards.
func (s Socket) within(f func() error) error {
	if s.Namespace == "" {
		return f()
	}
	namespace, err := os.Open(s.Namespace)
	if err != nil {
		return err
	}
	defer namespace.Close()
	done := make(chan error)
	go func() {
		runtime.LockOSThread()
		err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET)
		if err == nil {
			err = f()
		}
		done <- err
	}()
	return <-done
}

func (s Socket) listen() (l net.Listener, err error) {
	base := net.ListenConfig{Control: s.control}
	base.SetMultipathTCP(false)
	if s.Inherited != 0 {
		file := os.NewFile(uintptr(s.Inherited), "listener")
		defer file.Close()
		l, err = net.FileListener(file)
	} else {
		err = s.within(func() (err error) {
			if s.Plain || s.Wrapper != "" {
				l, err = base.Listen(context.Background(), "tcp", s.Address)
			} else {
				l, err = (&rdmanet.ListenConfig{Net: base}).Listen(context.Background(), "tcp", s.Address)
			}
			return err
		})
	}
	if err != nil || s.Plain || s.Inherited == 0 && s.Wrapper == "" {
		return l, err
	}
	if l, err = s.Wrapper.around(l); err != nil {
		return nil, err
	}
	return rdmanet.Wrap(l), nil
}

func (n *Node) locked(f func()) {
	n.mu.Lock()
	defer n.mu.Unlock()
	f()
}

// Listen serves until Unlisten.
func (n *Node) Listen(s Socket, address *string) error {
	l, err := s.listen()
	if err != nil {
		return err
	}
	*address = l.Addr().String()
	n.locked(func() { n.listeners = append(n.listeners, l) })
	go func() {
		for c, err := l.Accept(); err == nil; c, err = l.Accept() {
			n.locked(func() { n.accepted = append(n.accepted, c) })
			go func() {
				defer c.Close()
				if err := serve(c); err != nil {
					n.locked(func() { n.faults = append(n.faults, err.Error()) })
				}
			}()
		}
	}()
	return nil
}

func readExactly(r io.Reader, want []byte) error {
	got := make([]byte, len(want))
	if n, err := io.ReadFull(r, got); !bytes.HasPrefix(want, got[:n]) {
		return fmt.Errorf("the stream has %x in place of %x", got[:n], want)
	} else if err != nil {
		return io.EOF
	}
	return nil
}

// serve returns an error for wrong bytes only. A client may leave between two requests.
func serve(c net.Conn) error {
	if err := readExactly(c, greeting); errors.Is(err, io.EOF) {
		return nil
	} else if err != nil {
		return err
	}
	_, err := c.Write(greeting)
	for r := (request{}); err == nil && binary.Read(c, binary.BigEndian, &r) == nil; {
		if r.Size > 1<<20 {
			return fmt.Errorf("no client sent the request %x", r)
		}
		if err = (testnet.Payload{Seed: r.Seed, Size: int(r.Size)}).Verify(c); err == nil {
			reply := binary.BigEndian.AppendUint32(nil, uint32(os.Getpid()))
			_, err = c.Write(append(reply, testnet.Payload{Seed: ^r.Seed, Size: int(r.Size)}.Bytes()...))
		}
	}
	return err
}

// Proxy passes connections from s.From on to s.Address, with package net.
func (n *Node) Proxy(s Socket, _ *None) error {
	l, err := net.Listen("tcp", s.From)
	if err != nil {
		return err
	}
	go func() {
		for front, err := l.Accept(); err == nil; front, err = l.Accept() {
			if back, err := net.Dial("tcp", s.Address); err == nil {
				go func() { _, _ = io.Copy(front, back); _ = front.Close() }()
				go func() { _, _ = io.Copy(back, front); _ = back.Close() }()
			}
		}
	}()
	return nil
}

// Dial makes a connection.
func (n *Node) Dial(s Socket, id *int) (err error) {
	base := net.Dialer{Control: s.control}
	if s.From != "" {
		if base.LocalAddr, err = net.ResolveTCPAddr("tcp", s.From); err != nil {
			return err
		}
	}
	var c net.Conn
	err = s.within(func() (err error) {
		if s.Plain {
			c, err = base.Dial("tcp", s.Address)
		} else {
			c, err = (&rdmanet.Dialer{Net: base}).Dial("tcp", s.Address)
		}
		return err
	})
	if err != nil {
		return err
	}
	if s.Wrapper == withTLS {
		c = tls.Client(c, &tls.Config{InsecureSkipVerify: true})
	}
	n.locked(func() { *id, n.dialed = len(n.dialed), append(n.dialed, c) })
	if err = s.Wrapper.open(c); err != nil || s.Silent {
		return err
	}
	return n.Greet(*id, nil)
}

func (n *Node) conn(id int) (c net.Conn) {
	n.locked(func() { c = n.dialed[id] })
	return c
}

// Greet exchanges the first bytes.
func (n *Node) Greet(id int, _ *None) error {
	if _, err := n.conn(id).Write(greeting); err != nil {
		return err
	}
	return readExactly(n.conn(id), greeting)
}

// Burst is a series of requests that is long enough to make a stream busy.
type Burst struct {
	ID   int
	Seed uint64
	Size int // of each; zero leaves it to the seed
}

// Carried is the result of Talk.
type Carried struct {
	Server int // its process id
	// The bytes of both directions, and those of the whole process on shared memory meanwhile.
	Bytes, OnMemory uint64
}

func onMemory() uint64 {
	t := rdmanet.Stats().Transports[rdmanet.SharedMemory]
	return t.BytesRead + t.BytesWritten
}

// Talk sends a burst, and checks the replies.
func (n *Node) Talk(b Burst, carried *Carried) error {
	c, before := n.conn(b.ID), onMemory()
	for i := range uint64(30) {
		r := request{Seed: b.Seed<<8 + i, Size: uint64(b.Size)}
		if r.Size == 0 {
			r.Size = 1 + r.Seed*2654435761%3000
		}
		message, _ := binary.Append(nil, binary.BigEndian, r)
		message = append(message, testnet.Payload{Seed: r.Seed, Size: int(r.Size)}.Bytes()...)
		var server uint32
		_, err := c.Write(message)
		if err == nil {
			err = binary.Read(c, binary.BigEndian, &server)
		}
		if err == nil {
			err = testnet.Payload{Seed: ^r.Seed, Size: int(r.Size)}.Verify(c)
		}
		if err != nil {
			return err
		}
		carried.Server, carried.Bytes = int(server), carried.Bytes+uint64(len(message))+4+r.Size
	}
	carried.OnMemory = onMemory() - before
	return nil
}

// Close closes a dialed connection.
func (n *Node) Close(id int, _ *None) error { return n.conn(id).Close() }

// Unlisten closes every listener.
func (n *Node) Unlisten(None, *None) (err error) {
	n.locked(func() {
		for _, l := range n.listeners {
			err = errors.Join(err, l.Close())
		}
		n.listeners = nil
	})
	return err
}

// Drain drains shared memory, or resumes it.
func (n *Node) Drain(on bool, _ *None) error {
	if on {
		rdmanet.Drain(rdmanet.SharedMemory)
	} else {
		rdmanet.Resume(rdmanet.SharedMemory)
	}
	return nil
}

// Become changes the process's user.
func (n *Node) Become(user int, _ *None) error {
	return errors.Join(syscall.Setgroups(nil), syscall.Setgid(user), syscall.Setuid(user))
}

// Path is what Inspect says of a connection.
type Path struct {
	Name   string // of the transport, or on TCP of the reason
	Detail string
}

const linked = "shared memory"

// State is the result of Look.
type State struct {
	Dialed, Accepted []Path
	ShutDoors        []rdmanet.ReasonCode // on shared memory
	Faults           []string
	Goroutines       int
}

// Look describes the process.
func (n *Node) Look(_ None, s *State) error {
	var dialed, accepted []net.Conn
	n.locked(func() { dialed, accepted, s.Faults = n.dialed, n.accepted, n.faults })
	s.Dialed, s.Accepted, s.Goroutines = inspect(dialed), inspect(accepted), runtime.NumGoroutine()
	for _, door := range rdmanet.Stats().ShutDoors {
		if door.Transport == rdmanet.SharedMemory {
			s.ShutDoors = append(s.ShutDoors, door.Code)
		}
	}
	return nil
}

func inspect(conns []net.Conn) (paths []Path) {
	for _, c := range conns {
		if info := rdmanet.Inspect(c); info.Transport == rdmanet.SharedMemory {
			paths = append(paths, Path{Name: linked})
		} else {
			paths = append(paths, Path{string(info.Code), fmt.Sprint(info.Reason)})
		}
	}
	return paths
}
