package grpcdial_test

import (
	"context"
	"fmt"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/rdmanet"
)

func Example() {
	// The server swaps its listener.
	l, err := grpcdial.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(l) }()
	defer server.Stop()

	// The client adds one option.
	cc, err := grpc.NewClient(l.Addr().String(),
		grpcdial.Option(),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Panic(err)
	}
	defer cc.Close()

	reply, err := grpc_health_v1.NewHealthClient(cc).Check(context.Background(), &grpc_health_v1.HealthCheckRequest{})
	if err != nil {
		log.Panic(err)
	}
	fmt.Println(reply.GetStatus())
	// Output: SERVING
}

// This client is held to TCP. Both ends ask what they got.
func ExampleWithDialer() {
	l, err := grpcdial.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Panic(err)
	}
	server := grpc.NewServer(grpc.UnaryInterceptor(
		func(ctx context.Context, request any, _ *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
			fmt.Println("server:", grpcdial.Inspect(ctx).Transport)
			return next(ctx, request)
		}))
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	go func() { _ = server.Serve(l) }()
	defer server.Stop()

	dialer := &rdmanet.Dialer{Config: rdmanet.Config{Transports: []rdmanet.Transport{rdmanet.TCP}}}
	cc, err := grpc.NewClient(l.Addr().String(),
		grpcdial.WithDialer(dialer),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		log.Panic(err)
	}
	defer cc.Close()

	var p peer.Peer
	client := grpc_health_v1.NewHealthClient(cc)
	if _, err := client.Check(context.Background(), &grpc_health_v1.HealthCheckRequest{}, grpc.Peer(&p)); err != nil {
		log.Panic(err)
	}
	info := grpcdial.InspectPeer(&p)
	fmt.Println("client:", info.Transport, info.Code)
	// Output:
	// server: tcp
	// client: tcp disabled
}
