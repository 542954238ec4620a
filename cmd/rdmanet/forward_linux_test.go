package main

import (
	"encoding/json"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/testkit/lab"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// record is a line of a forwarder's log.
type record struct {
	Msg, Address, Transport, Error string
	RDMA, SHM, TCP, Moved, Reset   int
}

type forwarder struct {
	*lab.Process
	address string // as a command line takes it
}

func startForwarder(t *testing.T, h lab.Host, args ...string) forwarder {
	t.Helper()
	f := forwarder{Process: h.Start(t, "tool", lab.Options{
		Args: append([]string{"forward", "--json", "--dial-timeout=1m"}, args...),
		Env:  []string{"RDMANET_SETUP_TIMEOUT=1m", "RDMANET_STALL_TIMEOUT=1m"},
	})}
	f.address = f.await(t, "listening").Address
	return f
}

func (f forwarder) await(t *testing.T, message string) record {
	t.Helper()
	for {
		var r record
		require.NoError(t, json.Unmarshal([]byte(f.Line(t)), &r))
		if r.Msg == message {
			return r
		}
	}
}

// forwardToSharedMemory starts a forwarder from plain TCP to the returned listener.
func forwardToSharedMemory(t *testing.T, flags ...string) (forwarder, net.Listener) {
	t.Helper()
	l := testnet.SharedMemory(t).Listener(t)
	return startForwarder(t, lab.Loopback(), append(flags, "127.0.0.1:0", "rdmanet://"+l.Addr().String())...), l
}

func (f forwarder) connect(t *testing.T, l net.Listener) (client, server rdmanet.Conn) {
	t.Helper()
	c, err := net.Dial("tcp", f.address)
	client = testnet.Plain().Adopt(t, c, err)
	c, err = l.Accept()
	server = testnet.SharedMemory(t).Adopt(t, c, err)
	exchange(t, client, server)
	return client, server
}

func exchange(t *testing.T, a, b net.Conn) {
	t.Helper()
	for seed, way := range [][2]net.Conn{{a, b}, {b, a}} {
		p := testnet.Payload{Seed: uint64(seed), Size: 5000}
		require.NoError(t, way[1].SetReadDeadline(time.Now().Add(testnet.Patience)))
		require.NoError(t, p.Send(way[0]))
		require.NoError(t, p.Verify(way[1]))
	}
}

func TestForwardDrainsOnSIGTERM(t *testing.T) { drainsOn(t, syscall.SIGTERM) }

func TestForwardDrainsOnSIGHUP(t *testing.T) {
	if signal.Ignored(syscall.SIGHUP) { // as under nohup; a child inherits that, but not a handler
		hangups := make(chan os.Signal, 1)
		signal.Notify(hangups, syscall.SIGHUP)
		defer signal.Stop(hangups)
	}
	drainsOn(t, syscall.SIGHUP)
}

func drainsOn(t *testing.T, s os.Signal) {
	leak.Check(t)
	f, l := forwardToSharedMemory(t, "--drain-timeout=1h")
	client, server := f.connect(t, l)
	assert.Equal(t, "shm", f.await(t, "connected").Transport)
	f.Signal(s)
	f.await(t, "draining")
	f.Signal(syscall.SIGHUP) // cuts nothing short
	_, err := net.Dial("tcp", f.address)
	require.ErrorIs(t, err, syscall.ECONNREFUSED)

	exchange(t, client, server)
	tail := testnet.Payload{Seed: 7, Size: 20_000}
	require.NoError(t, client.CloseWrite())
	require.NoError(t, tail.Send(server))
	require.NoError(t, server.Close())
	assert.Equal(t, record{Msg: "stopped", SHM: 1}, f.await(t, "stopped"))
	assert.Equal(t, exitOK, exitOf(t, f.Process))
	require.NoError(t, tail.VerifyAll(client), "the tail outlives the forwarder")
}

func TestForwardJoinsUnixSocketsThroughSharedMemory(t *testing.T) {
	leak.Check(t)
	dir, err := os.MkdirTemp("", "forward") // that of t.TempDir may be too long for a socket
	require.NoError(t, err)
	defer os.RemoveAll(dir)
	front, back := filepath.Join(dir, "front"), filepath.Join(dir, "back")
	listen := func(path string) *net.UnixListener {
		l, err := net.ListenUnix("unix", &net.UnixAddr{Net: "unix", Name: path})
		require.NoError(t, err)
		return l
	}
	l, stale := listen(back), listen(front)
	defer l.Close()
	stale.SetUnlinkOnClose(false)
	require.NoError(t, stale.Close())

	far := startForwarder(t, lab.Loopback(), "rdmanet://127.0.0.1:0", "unix://"+back)
	near := startForwarder(t, lab.Loopback(), "unix:"+front, far.address)
	assert.Equal(t, "unix:"+front, near.address)
	client, err := net.DialUnix("unix", nil, &net.UnixAddr{Net: "unix", Name: front})
	require.NoError(t, err)
	defer client.Close()
	server, err := l.Accept()
	require.NoError(t, err)
	defer server.Close()
	exchange(t, client, server)
	assert.Equal(t, "shm", near.await(t, "connected").Transport)

	require.NoError(t, client.CloseWrite())
	require.NoError(t, testnet.Payload{}.VerifyAll(server))
	tail := testnet.Payload{Seed: 7, Size: 20_000}
	require.NoError(t, tail.Send(server))
	require.NoError(t, server.Close())
	require.NoError(t, tail.VerifyAll(client))

	plain := filepath.Join(dir, "file")
	require.NoError(t, os.WriteFile(plain, nil, 0o600))
	for _, taken := range []string{back, plain} {
		p := lab.Loopback().Start(t, "tool", lab.Options{Args: []string{"forward", taken, far.address}})
		assert.Equal(t, exitFailed, exitOf(t, p))
		assert.Contains(t, p.Stderr(), "address already in use")
		assert.FileExists(t, taken)
	}
	near.Signal(syscall.SIGTERM)
	assert.Equal(t, exitOK, exitOf(t, near.Process))
	assert.NoFileExists(t, front)
}

func TestForwardNeverEndsACutStreamCleanly(t *testing.T) {
	for name, c := range map[string]struct {
		drain   string
		signals []os.Signal
		exit    exitCode
	}{
		"time limit":    {"10ms", []os.Signal{syscall.SIGTERM}, exitFailed},
		"second signal": {"1h", []os.Signal{syscall.SIGTERM, os.Interrupt}, exitFailed},
		"killed":        {"1h", []os.Signal{os.Kill}, -1},
	} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			f, l := forwardToSharedMemory(t, "--drain-timeout", c.drain)
			client, server := f.connect(t, l)
			for _, s := range c.signals {
				f.Signal(s)
			}
			assert.Equal(t, c.exit, exitOf(t, f.Process))
			for _, conn := range []net.Conn{client, server} {
				_, err := io.ReadAll(conn)
				assert.ErrorIs(t, err, syscall.ECONNRESET)
			}
		})
	}
}

func TestForwardSurvivesRunningOutOfDescriptors(t *testing.T) {
	leak.Check(t)
	f, l := forwardToSharedMemory(t)
	client, server := f.connect(t, l)
	var limit unix.Rlimit
	require.NoError(t, unix.Prlimit(f.Pid(), unix.RLIMIT_NOFILE, nil, &limit))
	require.NoError(t, unix.Prlimit(f.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 3, Max: limit.Max}, nil))

	c, err := net.Dial("tcp", f.address)
	waiting := testnet.Plain().Adopt(t, c, err)
	assert.Contains(t, f.await(t, "accept failed").Error, "too many open files")
	exchange(t, client, server)

	require.NoError(t, unix.Prlimit(f.Pid(), unix.RLIMIT_NOFILE, &limit, nil))
	c, err = l.Accept()
	exchange(t, waiting, testnet.SharedMemory(t).Adopt(t, c, err))
}

func TestForwardReportsABusyPort(t *testing.T) {
	leak.Check(t)
	taken := testnet.Plain().Listener(t).Addr().String()
	p := lab.Loopback().Start(t, "tool", lab.Options{Args: []string{"forward", taken, "rdmanet://" + taken}})
	assert.Equal(t, exitFailed, exitOf(t, p))
	assert.Contains(t, p.Stderr(), "address already in use")
}

func TestRDMARedisThroughTwoForwarders(t *testing.T) {
	here, peer := lab.Guests(t)
	for _, program := range []string{"redis-server", "redis-benchmark", "redis-cli"} {
		_, err := exec.LookPath(program)
		require.NoError(t, err, "apt-get install redis-server redis-tools")
	}
	const port, clients, requests = "16379", 4, 200
	redis := peer.Exec(t, lab.Options{}, "redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "")
	far := startForwarder(t, peer, "rdmanet://"+peer.Addr().String()+":0", "127.0.0.1:"+port)
	near := startForwarder(t, here, "127.0.0.1:0", far.address)
	for line := ""; !strings.Contains(line, "Ready to accept"); {
		line = redis.Line(t)
	}

	_, front, err := net.SplitHostPort(near.address)
	require.NoError(t, err)
	results := here.Run(t, fmt.Sprintf("redis-benchmark -p %s -c %d -n %d -d 3000 -t set,get,incr --csv", front, clients, requests))
	assert.Regexp(t, `(?s)"SET",.*"GET",.*"INCR",`, results)
	assert.Equal(t, fmt.Sprint(requests), peer.Run(t, "redis-cli -p "+port+" get counter:__rand_int__"))

	for _, f := range []forwarder{near, far} {
		f.Signal(syscall.SIGTERM)
		totals := f.await(t, "stopped")
		assert.GreaterOrEqual(t, totals.RDMA, 3*clients)
		assert.Equal(t, record{Msg: "stopped", RDMA: totals.RDMA}, totals, "all on rdma, from start to end")
		assert.Equal(t, exitOK, exitOf(t, f.Process))
	}
}
