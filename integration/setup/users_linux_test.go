package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/rdmanet"
)

const otherUser = 54321

// squatRole holds the door of a TCP port that is not its own, and answers one dialer as
// a listener would. It prints the code that it is declined with.
func squatRole(args []string) error {
	ctx := context.Background()
	d, err := shm.Transport{}.Listen(sock.Binding{Addr: netip.MustParseAddrPort(args[0])}, nil)
	if err != nil {
		return err
	}
	fmt.Println("open")
	r, err := d.Accept()
	if err != nil {
		return err
	}
	s, err := r.Accept(ctx)
	for err == nil {
		var m wire.Message
		switch m, err = s.Receive(ctx); m.Kind {
		case wire.Hint:
			s.Send(wire.Message{Kind: wire.Noted, Call: m.Call})
		case wire.Call:
			s.Send(wire.Message{Kind: wire.Answer, Call: m.Call, Ring: m.Ring, Flags: m.Flags})
		case wire.Decline:
			fmt.Println(m.Code)
			return nil
		default:
		}
	}
	return err
}

func TestAnotherUserCannotPoseAsTheServer(t *testing.T) {
	r := shmRig(t)
	l, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	defer l.Close()
	squatter := lab.Loopback().Start(t, "squat", lab.Options{Args: []string{l.Addr().String()}, User: otherUser})
	require.Equal(t, "open", squatter.Line(t))

	// The server finds its door taken, and serves TCP.
	l = rdmanet.Wrap(l)
	defer l.Close()
	c := r.dial(l.Addr().String())
	assert.Equal(t, rdmanet.ReasonUntrusted, rdmanet.Inspect(c).Code)
	assert.Equal(t, "untrusted", squatter.Line(t))
	requireExchange(t, c, r.keep(l.Accept()))
}

// callRole calls for a connection that is not its own, and prints the code of the reply.
func callRole(args []string) error {
	ends := wire.Ends{Local: netip.MustParseAddrPort(args[0]), Remote: netip.MustParseAddrPort(args[1])}
	s, err := shm.Transport{}.Dial(context.Background(), link.Address{Remote: ends.Remote}, wire.Intro{}, nil)
	if err != nil {
		return err
	}
	s.Send(wire.Message{Kind: wire.Call, Call: 1, Ends: ends, Ring: 4096, Flags: wire.InDial | wire.Urgent})
	m, err := s.Receive(context.Background())
	fmt.Println(m.Code)
	return err
}

func TestAnotherUserCannotPoseAsTheClient(t *testing.T) {
	r := shmRig(t)
	r.listen()
	c := r.dialPlain()
	args := []string{c.LocalAddr().String(), c.RemoteAddr().String()}
	require.Equal(t, "untrusted", lab.Loopback().Start(t, "call", lab.Options{Args: args, User: otherUser}).Line(t))
	_, server := r.requireWorks(c)
	assert.Equal(t, rdmanet.ReasonUntrusted, server.Code)
	assert.Zero(t, r.server.links.Load())
}

func startEcho(t *testing.T, args ...string) *lab.Process {
	return lab.Loopback().Start(t, "echo", lab.Options{Args: args})
}

// echoRole serves one connection. With an argument it then only half closes it, and stays.
func echoRole(args []string) error {
	config := rdmanet.ListenConfig{Config: testnet.Config(rdmanet.SharedMemory)}
	l, err := config.Listen(context.Background(), "tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Println(sock.AddrPort(l.Addr()))
	c, err := l.Accept()
	if err != nil {
		return err
	}
	if _, err = io.Copy(c, c); len(args) > 0 {
		err = errors.Join(err, c.(rdmanet.Conn).CloseWrite())
		time.Sleep(testnet.Patience)
	}
	return errors.Join(err, c.Close())
}

func TestSharedMemoryWorksBetweenUsers(t *testing.T) {
	r := shmRig(t)
	server := lab.Loopback().Start(t, "echo", lab.Options{User: otherUser})
	c := r.dial(server.Line(t))
	testnet.SharedMemory(t).RequireTransport(t, c)
	payload := testnet.Payload{Seed: 8, Size: 100 << 10}
	require.NoError(t, errors.Join(payload.Send(c), c.(rdmanet.Conn).CloseWrite(), payload.VerifyAll(c)))
	require.NoError(t, server.Wait(t))
}
