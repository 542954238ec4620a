package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/go-rdma/rdma/grpcdial"
	"github.com/go-rdma/rdma/rdmanet"
)

func serveGRPC(l net.Listener) error {
	server := grpc.NewServer()
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	return server.Serve(grpcdial.NewListener(l))
}

type grpcClient struct {
	*grpc.ClientConn
	server peer.Peer
}

func connectGRPC(address string) (client, error) {
	cc, err := grpc.NewClient(address, grpcdial.Option(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, err
	}
	return &grpcClient{ClientConn: cc}, nil
}

func (c *grpcClient) call(ctx context.Context) error {
	_, err := grpc_health_v1.NewHealthClient(c).Check(ctx, &grpc_health_v1.HealthCheckRequest{}, grpc.Peer(&c.server))
	return err
}

func (c *grpcClient) inspect() rdmanet.Info { return grpcdial.InspectPeer(&c.server) }
