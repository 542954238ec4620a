package grpcdial_test

import (
	"net"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
	"google.golang.org/grpc"
	"google.golang.org/grpc/keepalive"

	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

type socketOptions struct{ KeepAlive, Idle, Interval, Count, UserTimeout int }

// optionsOf reads the options of this process's socket between two addresses.
func optionsOf(t *testing.T, local, remote net.Addr) socketOptions {
	t.Helper()
	is := func(got unix.Sockaddr, want net.Addr) bool {
		inet, ok := got.(*unix.SockaddrInet4)
		return ok && inet.Port == want.(*net.TCPAddr).Port
	}
	entries, err := os.ReadDir("/proc/self/fd")
	require.NoError(t, err)
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		here, _ := unix.Getsockname(fd)
		there, _ := unix.Getpeername(fd)
		if !is(here, local) || !is(there, remote) {
			continue
		}
		get := func(level, option int) int {
			value, err := unix.GetsockoptInt(fd, level, option)
			require.NoError(t, err)
			return value
		}
		return socketOptions{
			get(unix.SOL_SOCKET, unix.SO_KEEPALIVE), get(unix.IPPROTO_TCP, unix.TCP_KEEPIDLE), get(unix.IPPROTO_TCP, unix.TCP_KEEPINTVL),
			get(unix.IPPROTO_TCP, unix.TCP_KEEPCNT), get(unix.IPPROTO_TCP, unix.TCP_USER_TIMEOUT),
		}
	}
	require.FailNow(t, "no such socket", "%v to %v", local, remote)
	return socketOptions{}
}

func TestSocketOptionsAreThoseOfGRPC(t *testing.T) {
	shm := testnet.SharedMemory(t)
	var serverOptions []grpc.ServerOption
	call := func(l net.Listener, want rdmanet.Transport, options ...grpc.DialOption) (client, server socketOptions) {
		serve(t, l, serverOptions...)
		p := check(t, connect(t, l.Addr().String(), options...))
		require.Equal(t, want, grpcdial.InspectPeer(p).Transport)
		return optionsOf(t, p.LocalAddr, p.Addr), optionsOf(t, p.Addr, p.LocalAddr)
	}

	wantClient, wantServer := call(testnet.Plain().Listener(t), rdmanet.TCP)
	l, err := grpcdial.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	client, server := call(l, rdmanet.SharedMemory, grpcdial.Option())
	assert.Equal(t, wantClient, client, "client")
	assert.Equal(t, wantServer, server, "server")
	_, server = call(grpcdial.NewListener(shm.Listener(t)), rdmanet.TCP)
	assert.Equal(t, wantServer, server, "server of a plain client")

	patient := grpc.KeepaliveParams(keepalive.ServerParameters{Timeout: time.Minute})
	config := rdmanet.ListenConfig{Net: net.ListenConfig{Control: grpcdial.UserTimeout(time.Minute)}, Config: testnet.Config(rdmanet.SharedMemory)}
	l, err = config.Listen(t.Context(), "tcp", "127.0.0.1:0")
	require.NoError(t, err)
	serverOptions = []grpc.ServerOption{patient}
	_, wantServer = call(testnet.Plain().Listener(t), rdmanet.TCP)
	_, server = call(grpcdial.NewListener(l), rdmanet.SharedMemory, grpcdial.Option())
	assert.Equal(t, wantServer, server, "server with keepalive parameters")

	pings := grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: time.Minute, Timeout: 7 * time.Second})
	wantClient, _ = call(testnet.Plain().Listener(t), rdmanet.TCP, pings)
	d := &rdmanet.Dialer{Net: net.Dialer{Control: grpcdial.UserTimeout(7 * time.Second)}, Config: testnet.Config(rdmanet.SharedMemory)}
	client, _ = call(shm.Listener(t), rdmanet.SharedMemory, pings, grpcdial.WithDialer(d))
	assert.Equal(t, wantClient, client, "client with keepalive parameters")

	d = &rdmanet.Dialer{Net: net.Dialer{KeepAlive: 41 * time.Second}, Config: testnet.Config(rdmanet.SharedMemory)}
	client, _ = call(shm.Listener(t), rdmanet.SharedMemory, grpcdial.WithDialer(d))
	assert.Equal(t, 41, client.Idle, "a dialer's own keepalive")
}
