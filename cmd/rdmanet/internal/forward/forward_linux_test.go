package forward

import (
	"context"
	"io"
	"log/slog"
	"net"
	"strconv"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/sock"
	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

func TestMain(m *testing.M) { lab.Main(m, nil) }

// rig is a forwarder between a client and a server that both use rdmanet, so a
// plain side shows as TCP only if it is really plain.
type rig struct {
	*Forwarder
	fast, front, back testnet.Network
	server            net.Listener
	stopped           bool
}

func newRig(t *testing.T, fast testnet.Network, listenFast bool) *rig {
	t.Helper()
	t.Setenv("RDMANET_TRANSPORTS", fast.Transport.String()+",tcp")
	t.Setenv("RDMANET_SETUP_TIMEOUT", testnet.Patience.String())
	r := &rig{fast: fast, front: fast, back: fast, server: fast.Listener(t)}
	if listenFast {
		r.back.Transport = rdmanet.TCP
	} else {
		r.front.Transport = rdmanet.TCP
	}
	var err error
	r.Forwarder, err = Start(t.Context(), Config{
		Listen:      Side{Address: net.JoinHostPort(fast.Host.String(), "0"), Accelerated: listenFast},
		Target:      Side{Address: r.server.Addr().String(), Accelerated: !listenFast},
		DialTimeout: testnet.Patience, Log: slog.New(slog.DiscardHandler),
	})
	require.NoError(t, err)
	t.Cleanup(func() {
		if !r.stopped {
			ctx, cancel := context.WithTimeout(context.Background(), testnet.Patience)
			defer cancel()
			assert.NoError(t, r.Shutdown(ctx), "a relay outlived both of its peers")
		}
	})
	return r
}

// connect returns once the relay runs.
func (r *rig) connect(t *testing.T) (client, server rdmanet.Conn) {
	t.Helper()
	c, err := r.front.Dial(t.Context(), "tcp", r.Addr().String())
	client = r.front.Adopt(t, c, err)
	c, err = r.server.Accept()
	server = r.back.Adopt(t, c, err)
	deadline := time.Now().Add(testnet.Patience)
	require.NoError(t, client.SetDeadline(deadline))
	require.NoError(t, server.SetDeadline(deadline))
	hello := testnet.Payload{Seed: 1, Size: 10}
	require.NoError(t, hello.Send(server))
	require.NoError(t, hello.Verify(client))
	return client, server
}

func eachDirection(t *testing.T, network func(testing.TB) testnet.Network, test func(*testing.T, *rig)) {
	for name, listenFast := range map[string]bool{"to rdmanet": false, "from rdmanet": true} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			test(t, newRig(t, network(t), listenFast))
		})
	}
}

// eachWay runs test with the client first, and with the server first.
func eachWay(test func(t *testing.T, a, b rdmanet.Conn)) func(*testing.T, *rig) {
	return func(t *testing.T, r *rig) {
		client, server := r.connect(t)
		test(t, client, server)
		client, server = r.connect(t)
		test(t, server, client)
	}
}

func halfClose(t *testing.T, a, b rdmanet.Conn) {
	size := 3<<20 + 17
	if lab.Emulated() {
		size /= 32
	}
	question, answer := testnet.Payload{Seed: 2, Size: size}, testnet.Payload{Seed: 3, Size: size + 1}
	var far errgroup.Group
	far.Go(func() error {
		defer b.Close()
		if err := question.VerifyAll(b); err != nil {
			return err
		}
		return answer.Send(b)
	})
	assert.NoError(t, question.Send(a))
	assert.NoError(t, a.CloseWrite())
	assert.NoError(t, answer.VerifyAll(a))
	require.NoError(t, far.Wait())
}

func reset(t *testing.T, c rdmanet.Conn) {
	t.Helper()
	require.NoError(t, c.SetLinger(0))
	require.NoError(t, c.Close())
}

func requireReset(t *testing.T, c net.Conn) {
	t.Helper()
	_, err := io.Copy(io.Discard, struct{ io.Reader }{c})
	require.ErrorIs(t, err, syscall.ECONNRESET)
}

func cut(t *testing.T, a, b rdmanet.Conn) {
	last := testnet.Payload{Seed: 4, Size: 900}
	require.NoError(t, last.Send(a))
	require.NoError(t, last.Verify(b))
	reset(t, a)
	requireReset(t, b)
}

func TestHalfClosesPassThrough(t *testing.T) {
	eachDirection(t, testnet.SharedMemory, eachWay(halfClose))
}

func TestResetsPassThrough(t *testing.T) { eachDirection(t, testnet.SharedMemory, eachWay(cut)) }

func TestRDMAHalfClosesAndResetsPassThrough(t *testing.T) {
	eachDirection(t, testnet.RDMA, func(t *testing.T, r *rig) {
		eachWay(halfClose)(t, r)
		eachWay(cut)(t, r)
	})
}

func TestTheLastWordsBeforeAResetArrive(t *testing.T) {
	eachDirection(t, testnet.SharedMemory, eachWay(func(t *testing.T, a, b rdmanet.Conn) {
		last := testnet.Payload{Seed: 5, Size: 700}
		_, err := a.Write(last.Bytes())
		require.NoError(t, err)
		reset(t, a)
		require.NoError(t, last.Verify(b))
		requireReset(t, b)
	}))
}

func TestAWriterLearnsThatItsReaderIsGone(t *testing.T) {
	eachDirection(t, testnet.SharedMemory, eachWay(func(t *testing.T, a, b rdmanet.Conn) {
		require.NoError(t, a.Close())
		err := testnet.Payload{Seed: 6, Size: 1 << 30}.Send(b)
		require.Error(t, err)
		var failure syscall.Errno
		require.ErrorAs(t, err, &failure)
	}))
}

func TestAResetThatAWriteTookIsStillNoEnd(t *testing.T) {
	// The listener is a plain one, so rdmanet's connection has no records.
	for _, n := range []testnet.Network{testnet.Plain(), testnet.SharedMemory(t)} {
		t.Run(n.Name, func(t *testing.T) {
			leak.Check(t)
			plain := testnet.Plain()
			plain.Dial = n.Dial
			near, far := plain.Pair(t)
			e := newEnd(near)
			reset(t, far)
			require.Eventually(t, func() bool { return sock.HealthOf(e.socket).Closed }, testnet.Patience, time.Millisecond)
			require.ErrorIs(t, e.write([]byte("late")), syscall.ECONNRESET)
			_, err := e.read(make([]byte, 1))
			require.ErrorIs(t, err, syscall.ECONNRESET)
		})
	}
}

func TestARefusingTargetResetsOnlyItsClient(t *testing.T) {
	eachDirection(t, testnet.SharedMemory, func(t *testing.T, r *rig) {
		address := r.server.Addr().String()
		require.NoError(t, r.server.Close())
		// A call that comes after the forwarder has closed the connection gets no answer.
		impatient := testnet.Config(r.fast.Transport)
		impatient.SetupTimeout = 200 * time.Millisecond
		for range 3 {
			c, err := testnet.New(r.fast.Host, impatient).Dial(t.Context(), "tcp", r.Addr().String())
			if err != nil { // the reset overtook the dial
				require.ErrorIs(t, err, syscall.ECONNRESET)
				continue
			}
			requireReset(t, c)
			require.NoError(t, c.Close())
		}
		var err error
		r.server, err = r.fast.Listen("tcp", address)
		require.NoError(t, err)
		defer r.server.Close()
		client, server := r.connect(t)
		halfClose(t, client, server)
	})
}

func TestShutdownResetsWhatIsLeft(t *testing.T) {
	eachDirection(t, testnet.SharedMemory, func(t *testing.T, r *rig) {
		client, server := r.connect(t)
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		r.stopped = true
		require.ErrorContains(t, r.Shutdown(ctx), ": 1")
		requireReset(t, client)
		requireReset(t, server)
	})
}

func TestAForwarderDoesNotDialItself(t *testing.T) {
	own := &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1), Port: 7000}
	wildcard := &net.TCPAddr{IP: net.IPv6unspecified, Port: 7000}
	leads := func(host string, port int, l net.Addr) bool {
		return Side{Address: net.JoinHostPort(host, strconv.Itoa(port))}.leadsTo(t.Context(), l)
	}
	assert.True(t, leads("127.0.0.1", 7000, own))
	assert.True(t, leads("", 7000, own))
	assert.True(t, leads("127.0.0.2", 7000, wildcard))
	assert.False(t, leads("127.0.0.2", 7000, own))
	assert.False(t, leads("127.0.0.1", 7001, wildcard))
}
