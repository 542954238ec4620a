package main

import (
	"context"
	"errors"
	"flag"
	"io"
	"log"
	"net"

	"github.com/go-rdma/rdma/bench/internal/host"
)

// serve is the server's side of a run between two hosts.
func serve(ctx context.Context, args []string, stderr io.Writer) error {
	flags := flag.NewFlagSet("bench serve", flag.ContinueOnError)
	address := flags.String("listen", "", "`host[:port]` to listen on, by default port "+host.DefaultPort+"; whoever reaches it can load this host")
	if err := parseFlags(flags, args, stderr); err != nil {
		return err
	}
	if *address == "" {
		return errors.New("serve needs -listen host[:port], with this host's address on the RDMA network")
	}
	logger := log.New(stderr, "", 0)
	return host.Serve(ctx, *address,
		func(at net.Addr) { logger.Println("On the other host, run: bench -peer", at) },
		func(err error) { logger.Println(err) })
}
