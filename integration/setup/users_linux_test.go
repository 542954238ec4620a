package setup

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/link/shm"
	"github.com/go-rdma/rdma/internal/handshake"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

const otherUser = 54321

// squatRole holds the door of a TCP port that is not its own, and answers one
// dialer as a listener would. It prints the kind of the dialer's second message.
func squatRole(args []string) error {
	ctx := context.Background()
	d, err := shm.Fabric{}.Open(fabric.Binding{Addr: netip.MustParseAddrPort(args[0])}, testnet.SimSettings())
	if err != nil {
		return err
	}
	fmt.Println("open")
	s, err := d.Accept()
	if err != nil {
		return err
	}
	var m fabric.Message
	err = s.Receive(ctx, &m)
	for _, kind := range []byte{2, 4} { // ack, seen
		m[5] = kind
		err = errors.Join(err, s.Send(ctx, &m))
	}
	err = errors.Join(err, s.Receive(ctx, &m))
	fmt.Println(m[5])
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
	assert.Equal(t, "5", squatter.Line(t), "want a withdraw")
	requireExchange(t, c, r.keep(l.Accept()))
}

// announceRole announces a connection that is not its own.
func announceRole(args []string) error {
	ends := fabric.Ends{Local: netip.MustParseAddrPort(args[0]), Remote: netip.MustParseAddrPort(args[1])}
	s, err := shm.Fabric{}.Knock(context.Background(), fabric.Target{Addr: ends.Remote, Local: true}, testnet.SimSettings())
	if err == nil {
		err = handshake.NewOffer(s, ends).Announce(context.Background())
	}
	fmt.Println(err)
	_, err = io.Copy(io.Discard, os.Stdin)
	return errors.Join(err, s.Send(context.Background(), new(fabric.Message)))
}

func TestAnotherUserCannotHoldUpAPlainClient(t *testing.T) {
	r := shmRig(t)
	r.listen()
	c := r.connectAfter(func(ends fabric.Ends) {
		args := []string{ends.Local.String(), ends.Remote.String()}
		require.Equal(t, "<nil>", lab.Loopback().Start(t, "announce", lab.Options{Args: args, User: otherUser}).Line(t))
	})
	_, server := r.requireWorks(c) // which accepts before the client has written
	assert.Equal(t, rdmanet.ReasonUntrusted, server.Code)
}

func echoRole([]string) error {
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
	_, err = io.Copy(c, c)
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
