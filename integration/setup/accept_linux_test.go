package setup

import (
	"errors"
	"net"
	"os"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/internal/transport"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/listener"
	"github.com/go-rdma/rdma/rdmanet"
)

// listenAndCount returns a function that counts the connections in the kernel's queue.
func (r *rig) listenAndCount() (queued func() int) {
	tcp, err := net.ListenTCP("tcp", &net.TCPAddr{IP: r.host.AsSlice()})
	require.NoError(r.t, err)
	socket, err := tcp.SyscallConn()
	require.NoError(r.t, err)
	r.listener = listener.New(tcp, r.server.engine, r.server.settings)
	r.t.Cleanup(func() { _ = r.listener.Close() })
	return func() (n int) {
		require.NoError(r.t, socket.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			require.NoError(r.t, err)
			n = int(info.Unacked)
		}))
		return n
	}
}

func (r *rig) requireAcceptedInOrder(dialed []net.Conn) {
	r.t.Helper()
	for _, c := range dialed {
		accepted := r.accept()
		require.Equal(r.t, c.LocalAddr().String(), accepted.RemoteAddr().String())
		requireExchange(r.t, c, accepted)
	}
	r.requireNothingToAccept()
}

func TestOnlyAcceptTakesAnotherProcessesDialFromTheKernel(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.asAProgram()
		queued := r.listenAndCount()
		var dialed []net.Conn
		for range 4 {
			dialed = append(dialed, r.dial(r.address()), r.dialPlain())
		}
		assert.Equal(t, 8, queued())
		requireExchange(t, dialed[0], r.accept())
		assert.Equal(t, 7, queued())
		r.requireAcceptedInOrder(dialed[1:])
	})
}

func TestDialThatCannotGoOnHasItsConnectionTakenEarlyAndInOrder(t *testing.T) {
	takenEarlyAndInOrder(t, onBothFabrics)
}

func TestRDMADialThatCannotGoOnHasItsConnectionTakenEarlyAndInOrder(t *testing.T) {
	takenEarlyAndInOrder(t, func(t *testing.T, test func(*testing.T, *rig)) { test(t, rdmaRig(t)) })
}

func takenEarlyAndInOrder(t *testing.T, onFabrics func(*testing.T, func(*testing.T, *rig))) {
	for name, prepare := range map[string]func(*rig){
		"from the same process": func(*rig) {},
		"without TCP": func(r *rig) {
			r.client.foreign, r.client.settings.Transports = true, transport.SetOf(r.client.Kind())
		},
	} {
		t.Run(name, func(t *testing.T) {
			onFabrics(t, func(t *testing.T, r *rig) {
				prepare(r)
				queued := r.listenAndCount()
				var dialed []net.Conn
				for range 5 {
					dialed = append(dialed, r.dialPlain(), r.dialPlain(), r.dial(r.address()))
					require.Equal(t, r.client.Kind().String(), rdmanet.Inspect(dialed[len(dialed)-1]).Transport.String())
				}
				dialed = append(dialed, r.dialPlain(), r.dialPlain())
				time.Sleep(50 * time.Millisecond)
				assert.Equal(t, 2, queued(), "those behind the last such dial stay")
				r.requireAcceptedInOrder(dialed)
			})
		})
	}
}

func TestConnectionTakenEarlyIsTreatedAsInTheKernelsQueue(t *testing.T) {
	onBothFabrics(t, treatedAsInTheKernelsQueue)
}

func TestRDMAConnectionTakenEarlyIsTreatedAsInTheKernelsQueue(t *testing.T) {
	treatedAsInTheKernelsQueue(t, rdmaRig(t))
}

func treatedAsInTheKernelsQueue(t *testing.T, r *rig) {
	queued := r.listenAndCount()
	first, plain, last := r.dial(r.address()), r.dialPlain(), r.dial(r.address())
	require.Zero(t, queued())

	require.NoError(t, r.listener.SetDeadline(sock.LongAgo))
	_, err := r.listener.Accept()
	require.ErrorIs(t, err, os.ErrDeadlineExceeded)
	require.IsType(t, &net.OpError{}, err) //nolint:testifylint // It must be the outermost type.
	requireExchange(t, first, r.accept())

	require.NoError(t, r.listener.Close())
	for _, c := range []net.Conn{plain, last} {
		require.NoError(t, c.SetDeadline(time.Now().Add(testnet.Patience)))
		_, err := c.Read(make([]byte, 1))
		require.ErrorIs(t, err, syscall.ECONNRESET)
	}
	_, err = r.listener.Accept()
	require.ErrorIs(t, err, net.ErrClosed)
}

func TestPastTheLimitOnWaitingCallsDialsGetTCP(t *testing.T) {
	const limit = 4096
	r := shmRig(t)
	r.listen()
	s := r.session(wire.Ends{})
	for id := range wire.CallID(limit + 1) {
		s.Send(wire.Message{Kind: wire.Call, Call: id + 1, Ends: r.nowhere(uint16(id + 1)), Ring: 4096})
	}
	m, err := receive(t, s)
	require.NoError(t, err)
	assert.Equal(t, wire.Message{Kind: wire.Decline, Call: limit + 1, Code: reason.Busy}, m)
	client, _ := r.connect()
	assert.Equal(t, rdmanet.ReasonBusy, client.Code)

	s.Close()
	eventually(t, "there is room again", func() bool { client, _ := r.connect(); return client.Transport == rdmanet.SharedMemory })
}

// inEachDirection runs a test in which bytes go only to the server, and only to the client.
func inEachDirection(t *testing.T, test func(t *testing.T, r *rig, order func(dialed, accepted net.Conn) (from, to net.Conn))) {
	for name, order := range map[string]func(a, b net.Conn) (net.Conn, net.Conn){
		"up":   func(a, b net.Conn) (net.Conn, net.Conn) { return a, b },
		"down": func(a, b net.Conn) (net.Conn, net.Conn) { return b, a },
	} {
		t.Run(name, func(t *testing.T) { onBothFabrics(t, func(t *testing.T, r *rig) { test(t, r, order) }) })
	}
}

func TestDialThatIsAcceptedLateGetsItsLinkAfterwards(t *testing.T) {
	inEachDirection(t, func(t *testing.T, r *rig, order func(a, b net.Conn) (net.Conn, net.Conn)) {
		r.asAProgram()
		r.client.settings.SetupTimeout = brief
		r.listen()
		dialed := []net.Conn{r.dial(r.address()), r.dial(r.address()), r.dial(r.address())}
		for _, c := range dialed {
			require.Equal(t, rdmanet.ReasonNotSeen, rdmanet.Inspect(c).Code)
		}
		for _, c := range dialed {
			accepted := r.accept()
			r.requireCarried(order(c, accepted))
			requireExchange(t, c, accepted)
		}
	})
}

func TestDialWhoseServerStandsStillGetsItsLinkAfterwards(t *testing.T) {
	for name, kind := range map[string]wire.Kind{"hint": wire.Hint, "call": wire.Call, "joined": wire.Joined} {
		t.Run(name, func(t *testing.T) {
			inEachDirection(t, func(t *testing.T, r *rig, order func(a, b net.Conn) (net.Conn, net.Conn)) {
				var hold atomic.Bool
				resume := r.server.holdAt(t, kind, &hold)
				r.listen()
				r.requireCarried(r.dial(r.address()), r.accept()) // which keeps the session
				r.asAProgram()
				hold.Store(true)
				var server errgroup.Group
				var accepted net.Conn
				server.Go(func() (err error) { accepted, err = r.listener.Accept(); return err })
				dialed := r.requireNoWait(r.address())
				err := server.Wait()
				from, to := order(dialed, r.keep(accepted, err))
				meanwhile := testnet.Payload{Seed: 9, Size: 300}
				require.NoError(t, errors.Join(meanwhile.Send(from), meanwhile.Verify(to)))
				resume()
				r.requireCarried(from, to)
				requireExchange(t, from, to)
			})
		})
	}
}

// A write may miss so short a deadline on a busy machine, but not every one.
func TestFirstWriteWaitsForSetUpOnlyAsItsDeadlineAllows(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.asAProgram()
		r.client.send = func(m *wire.Message) bool { return m.Kind != wire.Accept } // the answer to a proposal
		r.listen()
		greeting := testnet.Payload{Seed: 3, Size: 64}
		for try := 1; ; try++ {
			dialed, accepted := r.dial(r.address()), r.accept()
			eventually(t, "the call is answered", func() bool { return rdmanet.Inspect(accepted).Transport != rdmanet.TCP })
			require.NoError(t, accepted.SetWriteDeadline(time.Now().Add(20*time.Millisecond)))
			_, err := accepted.Write(greeting.Bytes())
			if err == nil {
				require.NoError(t, greeting.Verify(dialed))
				return
			}
			require.Less(t, try, 20, err)
		}
	})
}

func TestDialToAStoppedProcessGetsItsLinkAfterwards(t *testing.T) {
	r := shmRig(t)
	r.asAProgram()
	server := startEcho(t)
	address := server.Line(t)
	server.Signal(syscall.SIGSTOP)
	time.Sleep(20 * time.Millisecond)
	c, meanwhile := r.requireNoWait(address), testnet.Payload{Seed: 2, Size: 3000}
	require.NoError(t, meanwhile.Send(c))
	server.Signal(syscall.SIGCONT)
	require.NoError(t, meanwhile.Verify(c))
	r.requireCarried(c, c)
}

func TestServerThatRepliesAndClosesAtOnceLosesNoByte(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.asAProgram()
		r.listen()
		const connections = 100
		reply := func(i int) testnet.Payload { return testnet.Payload{Seed: uint64(i), Size: 1 + i*i*i%(300<<10)} }
		var server errgroup.Group
		server.Go(func() error {
			for i := range connections {
				c, err := r.listener.Accept()
				if err == nil {
					_, err = c.Write(reply(i).Bytes())
					err = errors.Join(err, c.Close())
				}
				if err != nil {
					return err
				}
			}
			return nil
		})
		for i := range connections {
			c := r.dial(r.address())
			require.NoError(t, c.SetDeadline(time.Now().Add(testnet.Patience)))
			require.NoError(t, errors.Join(reply(i).VerifyAll(c), c.Close()))
		}
		require.NoError(t, server.Wait())
		assert.Positive(t, r.client.links.Load())
	})
}

func TestServerThatClosesItsListenerAfterAcceptGetsALink(t *testing.T) {
	onBothFabrics(t, func(t *testing.T, r *rig) {
		r.client.foreign = true
		r.listen()
		closed := make(chan struct{})
		r.client.beforeCall = func() { <-closed; time.Sleep(10 * time.Millisecond) }
		var server errgroup.Group
		var accepted net.Conn
		server.Go(func() (err error) {
			defer close(closed)
			accepted, err = r.listener.Accept()
			return errors.Join(err, r.listener.Close())
		})
		dialed := r.dial(r.address())
		err := server.Wait()
		r.requireCarried(dialed, r.keep(accepted, err))

		r.client.settings.AwaitSetup = false
		r.listenAt(new(net.ListenConfig), r.address())
		require.Empty(t, rdmanet.Stats().ShutDoors, "the doors are free")
		r.requireCarried(r.dial(r.address()), r.accept())
	})
}

// crowded is a transport on which the first ports that are asked for are taken.
type crowded struct {
	link.Transport
	taken int
}

func (c *crowded) Listen(b sock.Binding, s *settings.Settings) (link.Door, error) {
	if c.taken--; c.taken >= 0 {
		return nil, reason.Wrap(reason.Busy, "binding", syscall.EADDRINUSE)
	}
	return c.Transport.Listen(b, s)
}

func TestListenOnAnyPortPassesOverOneWhoseDoorIsTaken(t *testing.T) {
	r := simRig(t)
	var shut atomic.Int32
	defer rdmanet.Observe(func(e rdmanet.Event) {
		if e.Kind == rdmanet.EventDoorShut {
			shut.Add(1)
		}
	})()
	listen := func(address string, taken int) {
		l, err := listener.Listen(t.Context(), new(net.ListenConfig), "tcp", address, testnet.Engine(&crowded{r.server, taken}), r.server.settings)
		require.NoError(t, err)
		r.listener = l.(*listener.Listener)
	}
	listen("127.0.0.1:0", 3)
	r.requireAccelerated()
	assert.Zero(t, shut.Load())
	require.NoError(t, r.listener.Close())

	for address, taken := range map[string]int{r.address(): 1, "127.0.0.1:": 1000} {
		listen(address, taken)
		doors := rdmanet.Stats().ShutDoors
		require.NoError(t, r.listener.Close())
		require.Len(t, doors, 1)
		assert.Equal(t, rdmanet.ReasonBusy, doors[0].Code)
	}
}
