package integration

import (
	"context"
	"fmt"
	"io"
	"net"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/grpclog"
	"google.golang.org/grpc/interop"
	"google.golang.org/grpc/interop/grpc_testing"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/peer"

	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// An interop case reports failure by logging a fatal error, after which gRPC
// exits the process. This logger panics instead, for runInterop to recover.
type panickingLogger struct{ grpclog.LoggerV2 }

type interopFailure string

func (panickingLogger) Fatalln(args ...any) { panic(interopFailure(fmt.Sprint(args...))) }

func init() {
	grpclog.SetLoggerV2(panickingLogger{grpclog.NewLoggerV2(io.Discard, io.Discard, io.Discard)})
}

func runInterop(t *testing.T, name string, run func(context.Context)) {
	t.Helper()
	t.Run(name, func(t *testing.T) {
		ctx, cancel := context.WithTimeout(t.Context(), testnet.Patience)
		defer cancel()
		require.NotPanics(t, func() { run(ctx) })
	})
}

const transportKey = "handler-transport"

func serveInterop(l net.Listener) error {
	server := grpc.NewServer(grpc.UnaryInterceptor(
		func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			if err := grpc.SetTrailer(ctx, metadata.Pairs(transportKey, grpcdial.Inspect(ctx).Transport.String())); err != nil {
				return nil, err
			}
			return next(ctx, request)
		}))
	grpc_testing.RegisterTestServiceServer(server, interop.NewTestServer())
	return server.Serve(l)
}

func interopCasesPassOverGRPC(t *testing.T, r route) {
	server := r.serve(t, serveInterop)
	cc, err := grpc.NewClient(server.address,
		grpcdial.WithDialer(&rdmanet.Dialer{Config: testnet.Config(r.Transport)}),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	defer cc.Close()
	client := grpc_testing.NewTestServiceClient(cc)

	requireTransport := func() {
		var p peer.Peer
		var trailer metadata.MD
		_, err := client.EmptyCall(t.Context(), &grpc_testing.Empty{}, grpc.Peer(&p), grpc.Trailer(&trailer))
		require.NoError(t, err)
		info := grpcdial.InspectPeer(&p)
		require.Equal(t, r.Transport, info.Transport, "reason: %v", info.Reason)
		assert.Equal(t, []string{r.Transport.String()}, trailer.Get(transportKey))
		server.requireAccepted(t, 1, r.Transport)
	}

	requireTransport()
	for _, do := range []func(context.Context, grpc_testing.TestServiceClient, ...grpc.CallOption){
		interop.DoEmptyUnaryCall,
		interop.DoLargeUnaryCall,
		interop.DoClientStreaming,
		interop.DoServerStreaming,
		interop.DoPingPong,
		interop.DoEmptyStream,
		interop.DoTimeoutOnSleepingServer,
		interop.DoCancelAfterBegin,
		interop.DoCancelAfterFirstResponse,
		interop.DoCustomMetadata,
		interop.DoStatusCodeAndMessage,
		interop.DoSpecialStatusMessage,
	} {
		runInterop(t, nameOf(do), func(ctx context.Context) { do(ctx, client) })
	}
	runInterop(t, "DoUnimplementedMethod", func(ctx context.Context) { interop.DoUnimplementedMethod(ctx, cc) })
	runInterop(t, "DoUnimplementedService", func(ctx context.Context) {
		interop.DoUnimplementedService(ctx, grpc_testing.NewUnimplementedServiceClient(cc))
	})
	requireTransport()
}
