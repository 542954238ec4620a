// Command client asks a gRPC server for its health through rdmanet, and prints
// the answer and the transport. The server need not use rdmanet.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"

	"github.com/go-rdma/rdma/grpcdial"
)

func main() {
	target := flag.String("target", "127.0.0.1:50051", "the server's `address`")
	flag.Parse()
	if err := check(*target); err != nil {
		log.Fatal(err)
	}
}

func check(target string) error {
	cc, err := grpc.NewClient(target,
		grpcdial.Option(), // The one added line.
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer cc.Close()

	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	var server peer.Peer
	reply, err := grpc_health_v1.NewHealthClient(cc).Check(ctx, &grpc_health_v1.HealthCheckRequest{}, grpc.Peer(&server))
	if err != nil {
		return err
	}

	info := grpcdial.InspectPeer(&server)
	fmt.Println(reply.GetStatus(), "over", info.Transport)
	if info.Reason != nil {
		fmt.Println("reason:", info.Reason)
	}
	return nil
}
