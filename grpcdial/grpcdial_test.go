package grpcdial_test

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/credentials/local"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// serve runs the health service on l until the test ends. The channel gets what
// the handler of each call learns about its connection.
func serve(t *testing.T, l net.Listener, options ...grpc.ServerOption) <-chan rdmanet.Info {
	t.Helper()
	seen := make(chan rdmanet.Info, 1)
	server := grpc.NewServer(append(options, grpc.UnaryInterceptor(
		func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			seen <- grpcdial.Inspect(ctx)
			return next(ctx, request)
		}))...)
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(l) }()
	t.Cleanup(server.Stop)
	return seen
}

func connect(t *testing.T, target string, options ...grpc.DialOption) grpc_health_v1.HealthClient {
	t.Helper()
	cc, err := grpc.NewClient(target,
		append([]grpc.DialOption{grpc.WithTransportCredentials(insecure.NewCredentials())}, options...)...)
	require.NoError(t, err)
	t.Cleanup(func() { assert.NoError(t, cc.Close()) })
	return grpc_health_v1.NewHealthClient(cc)
}

// check makes one call and returns its peer.
func check(t *testing.T, client grpc_health_v1.HealthClient) *peer.Peer {
	t.Helper()
	var p peer.Peer
	reply, err := client.Check(t.Context(), &grpc_health_v1.HealthCheckRequest{}, grpc.Peer(&p))
	require.NoError(t, err)
	require.Equal(t, grpc_health_v1.HealthCheckResponse_SERVING, reply.GetStatus())
	return &p
}

func TestBothEndsLearnTheTransport(t *testing.T) {
	for name, c := range map[string]struct {
		option grpc.DialOption
		want   rdmanet.Transport
	}{
		"Option":       {grpcdial.Option(), rdmanet.SharedMemory},
		"Dialer":       {grpc.WithContextDialer(grpcdial.Dialer()), rdmanet.SharedMemory},
		"nil dialer":   {grpcdial.WithDialer(nil), rdmanet.SharedMemory},
		"TCP dialer":   {grpcdial.WithDialer(&rdmanet.Dialer{Config: testnet.Config(rdmanet.TCP)}), rdmanet.TCP},
		"plain client": {grpc.EmptyDialOption{}, rdmanet.TCP},
	} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			l := testnet.SharedMemory(t).Listener(t)
			seen := serve(t, l)
			client := connect(t, l.Addr().String(), c.option)

			assert.Equal(t, c.want, grpcdial.InspectPeer(check(t, client)).Transport, "caller")
			assert.Equal(t, c.want, (<-seen).Transport, "handler")

			stream, err := client.Watch(t.Context(), &grpc_health_v1.HealthCheckRequest{})
			require.NoError(t, err)
			assert.Equal(t, c.want, grpcdial.Inspect(stream.Context()).Transport, "stream")
		})
	}
}

func TestCallerLearnsThatTheServerIsPlain(t *testing.T) {
	leak.Check(t)
	testnet.SharedMemory(t)
	l := testnet.Plain().Listener(t)
	serve(t, l)

	info := grpcdial.InspectPeer(check(t, connect(t, l.Addr().String(), grpcdial.Option())))
	assert.Equal(t, rdmanet.TCP, info.Transport)
	assert.Equal(t, rdmanet.ReasonPlainPeer, info.Code)
}

func TestLocalCredentialsTrustSharedMemoryNoMoreThanLoopback(t *testing.T) {
	leak.Check(t)
	authenticate := func(n testnet.Network) *peer.Peer {
		l := n.Listener(t)
		serve(t, l, grpc.Creds(local.NewCredentials()))
		p := check(t, connect(t, l.Addr().String(), grpcdial.Option(), grpc.WithTransportCredentials(local.NewCredentials())))
		require.Equal(t, n.Transport, grpcdial.InspectPeer(p).Transport)
		return p
	}
	assert.Equal(t, authenticate(testnet.Plain()).AuthInfo, authenticate(testnet.SharedMemory(t)).AuthInfo)
}

func TestUnixTargetsReachTheirSocket(t *testing.T) {
	if runtime.GOOS != "linux" {
		t.Skip("abstract sockets and long socket paths need Linux")
	}
	dir := t.TempDir()
	t.Chdir(dir)
	abstract := fmt.Sprintf("grpcdial-test-%d", os.Getpid())
	for name, c := range map[string]struct{ address, target string }{
		"absolute":             {filepath.Join(dir, "a"), "unix://" + dir + "/a"},
		"absolute, one slash":  {filepath.Join(dir, "b"), "unix:" + dir + "/b"},
		"escaped":              {filepath.Join(dir, "c?%#"), "unix://" + dir + "/c%3F%25%23"},
		"relative":             {"d", "unix:d"},
		"passed through":       {filepath.Join(dir, "e"), "passthrough:///unix://" + dir + "/e"},
		"abstract":             {"@" + abstract, "unix-abstract:" + abstract},
		"abstract with a path": {"@/" + abstract, "unix-abstract:///" + abstract},
		"abstract, zero byte":  {"\x00" + abstract, "passthrough:///%00" + abstract},
	} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			l, err := net.Listen("unix", c.address)
			require.NoError(t, err)
			seen := serve(t, l)

			p := check(t, connect(t, c.target, grpcdial.Option()))
			assert.Equal(t, "unix", p.Addr.Network())
			assert.Equal(t, rdmanet.ReasonUnmanaged, grpcdial.InspectPeer(p).Code)
			assert.Equal(t, rdmanet.ReasonUnmanaged, (<-seen).Code)
		})
	}
}

func TestRefusedDialMakesTheCallUnavailable(t *testing.T) {
	leak.Check(t)
	l := testnet.Plain().Listener(t)
	require.NoError(t, l.Close())

	_, want := connect(t, l.Addr().String()).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	_, err := connect(t, l.Addr().String(), grpcdial.Option()).Check(t.Context(), &grpc_health_v1.HealthCheckRequest{})
	assert.Equal(t, codes.Unavailable, status.Code(err))
	require.EqualError(t, err, want.Error())

	// A blocking dial gives up only on an error that is not temporary.
	block := func(option grpc.DialOption) error {
		ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
		defer cancel()
		_, err := grpc.DialContext(ctx, l.Addr().String(), option, grpc.WithBlock(), grpc.FailOnNonTempDialError(true), //nolint:staticcheck // Programs still do so.
			grpc.WithTransportCredentials(insecure.NewCredentials()))
		require.ErrorContains(t, err, "refused")
		return err
	}
	assert.EqualError(t, block(grpcdial.Option()), block(grpc.EmptyDialOption{}).Error())
}

func TestNoPeerIsUnmanaged(t *testing.T) {
	for _, info := range []rdmanet.Info{
		grpcdial.Inspect(t.Context()),
		grpcdial.InspectPeer(nil),
		grpcdial.InspectPeer(&peer.Peer{}),
	} {
		assert.Equal(t, rdmanet.TCP, info.Transport)
		assert.Equal(t, rdmanet.ReasonUnmanaged, info.Code)
		require.Error(t, info.Reason)
	}
}
