package integration

import (
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/go-rdma/rdma/internal/tasks"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

const (
	kib = 1 << 10
	mib = 1 << 20
)

// longAgo is the deadline with which net/http aborts a Read.
var longAgo = time.Unix(1, 0)

// flood is more than any transport holds for a reader that does not read.
var (
	flood      = testnet.Payload{Seed: 99, Size: 12 * mib}
	floodBytes = sync.OnceValue(flood.Bytes)
)

// nameOf returns a top-level function's name, capitalized for a subtest.
func nameOf(function any) string {
	name := runtime.FuncForPC(reflect.ValueOf(function).Pointer()).Name()
	name = name[strings.LastIndexByte(name, '.')+1:]
	return strings.ToUpper(name[:1]) + name[1:]
}

func requireLinux(t *testing.T) {
	t.Helper()
	if runtime.GOOS != "linux" {
		t.Skip("needs Linux")
	}
}

// pair is n.Pair with a watchdog, which closes both ends so that a stuck test
// fails. A deadline would do the same, but would change how calls wait.
func pair(t *testing.T, n way) (client, server rdmanet.Conn) {
	t.Helper()
	client, server = n.Pair(t)
	closeIfStuck(t, client, server)
	return client, server
}

func closeIfStuck(t *testing.T, conns ...io.Closer) {
	t.Helper()
	watchdog := time.AfterFunc(2*testnet.Patience, func() {
		t.Error("the test is stuck: closing its connections")
		for _, c := range conns {
			_ = c.Close()
		}
	})
	t.Cleanup(func() { watchdog.Stop() })
}

// start runs f in a goroutine. Pass the result to await.
func start(f func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- f() }()
	return done
}

// await returns the result of a call from start, and fails if there is none.
func await(t *testing.T, done <-chan error) error {
	t.Helper()
	select {
	case err := <-done:
		return err
	case <-time.After(testnet.Patience):
		require.FailNow(t, "the call never returned")
		return nil
	}
}

// requireBlocked gives calls from start the time to park, and fails if one returns.
func requireBlocked(t *testing.T, calls ...<-chan error) {
	t.Helper()
	time.Sleep(30 * time.Millisecond)
	for _, done := range calls {
		select {
		case err := <-done:
			require.FailNow(t, "the call should have blocked", "it returned %v", err)
		default:
		}
	}
}

func readByte(c net.Conn) error {
	_, err := c.Read(make([]byte, 1))
	return err
}

func write(c net.Conn, b []byte) error {
	_, err := c.Write(b)
	return err
}

// duplex sends one payload and verifies another at the same time.
func duplex(c io.ReadWriteCloser, out, in testnet.Payload) error {
	sent := start(func() error { return out.Send(c) })
	if err := in.Verify(c); err != nil {
		_ = c.Close()
		return errors.Join(err, <-sent)
	}
	return <-sent
}

// exchange requires that bytes flow both ways between a and b.
func exchange(t *testing.T, a, b net.Conn) {
	t.Helper()
	there, back := testnet.Payload{Seed: 1, Size: 20*kib + 1}, testnet.Payload{Seed: 2, Size: 10*kib + 3}
	var ends errgroup.Group
	ends.Go(func() error { return duplex(a, there, back) })
	ends.Go(func() error { return duplex(b, back, there) })
	require.NoError(t, await(t, start(ends.Wait)))
}

// requireHealthy requires that a and b still work, and still on n's transport.
func requireHealthy(t *testing.T, n way, a, b net.Conn) {
	t.Helper()
	exchange(t, a, b)
	n.RequireTransport(t, a, b)
}

// fill writes the start of flood until c takes no more, because its peer does
// not read, and returns the part that it took.
func fill(c net.Conn) (testnet.Payload, error) {
	data := floodBytes()
	taken := testnet.Payload{Seed: flood.Seed}
	for taken.Size < len(data) {
		if err := c.SetWriteDeadline(time.Now().Add(40 * time.Millisecond)); err != nil {
			return taken, err
		}
		n, err := c.Write(data[taken.Size:])
		taken.Size += n
		if err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			return taken, err
		}
		if n == 0 && taken.Size > 0 {
			return taken, c.SetWriteDeadline(time.Time{})
		}
	}
	return taken, errors.New("the connection took a whole flood that nobody read")
}

// saturate is fill for a test.
func saturate(t *testing.T, c net.Conn) testnet.Payload {
	t.Helper()
	taken, err := fill(c)
	require.NoError(t, err)
	return taken
}

// requireOpError requires that err is itself a *net.OpError of TCP's shape.
func requireOpError(t *testing.T, err error, op string) *net.OpError {
	t.Helper()
	opError, ok := err.(*net.OpError) //nolint:errorlint // Programs assert the type, so it must be outermost.
	require.True(t, ok, "want a *net.OpError, got %T: %v", err, err)
	require.Equal(t, op, opError.Op)
	require.Equal(t, "tcp", opError.Net)
	return opError
}

// checkTransport is n.RequireTransport for code that has no test to end.
func checkTransport(n testnet.Network, c net.Conn) error {
	if got := n.TransportOf(c); got != n.Transport {
		return errors.Join(fmt.Errorf("the connection is on %v, want %v", got, n.Transport), rdmanet.Inspect(c).Reason)
	}
	return nil
}

// serveEach handles each connection in a goroutine and then closes it. It
// returns Accept's first error, once every handler has returned.
func serveEach(l net.Listener, handle func(net.Conn)) error {
	var handlers tasks.Group
	defer handlers.Wait()
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		handlers.Go(func() {
			defer c.Close()
			handle(c)
		})
	}
}

// echo returns c's bytes to their sender, who finds any fault. The wrappers keep
// io.Copy from splicing, whose pipes outlive a test in a pool.
func echo(c net.Conn) {
	_, _ = io.Copy(struct{ io.Writer }{c}, struct{ io.Reader }{c})
}

func addrPortOf(t *testing.T, address string) netip.AddrPort {
	t.Helper()
	parsed, err := netip.ParseAddrPort(address)
	require.NoError(t, err)
	return parsed
}
