// Command server serves gRPC's health service through rdmanet, and prints the
// transport of each call. The client is in the folder next to this one.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"

	"github.com/go-rdma/rdma/grpcdial"
)

func main() {
	address := flag.String("listen", "127.0.0.1:50051", "`address` to listen on")
	flag.Parse()

	l, err := grpcdial.Listen("tcp", *address) // In place of net.Listen.
	if err != nil {
		log.Fatal(err)
	}
	fmt.Println("listening on", l.Addr())

	server := grpc.NewServer(grpc.UnaryInterceptor(printTransport))
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	log.Fatal(server.Serve(l))
}

func printTransport(ctx context.Context, request any, call *grpc.UnaryServerInfo, next grpc.UnaryHandler) (any, error) {
	fmt.Println(call.FullMethod, "over", grpcdial.Inspect(ctx).Transport)
	return next(ctx, request)
}
