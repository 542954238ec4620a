// Command quickstart starts a server process, calls it over gRPC, HTTP and
// yamux on loopback, and prints for each the transport, the median round-trip
// time, and the reason if the transport is TCP.
//
// RDMANET_TRANSPORTS=tcp shows plain TCP for comparison. On a host with an RDMA
// device, RDMANET_TRANSPORTS=rdma uses that device.
package main

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// A stack is one protocol, with both of its halves.
type stack struct {
	name    string
	serve   func(net.Listener) error
	connect func(address string) (client, error)
}

// A client is the calling half of a stack.
type client interface {
	io.Closer
	// call makes one round trip.
	call(context.Context) error
	// inspect describes the connection that the last call used.
	inspect() rdmanet.Info
}

var stacks = []stack{
	{"gRPC", serveGRPC, connectGRPC},
	{"HTTP", serveHTTP, connectHTTP},
	{"yamux", serveYamux, connectYamux},
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("quickstart: ")
	isServer := flag.Bool("serve", false, "be the server process, until standard input ends")
	flag.Parse()

	run := runClient
	if *isServer {
		run = runServer
	}
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

// runServer serves each stack on a port of its own, and prints the addresses.
func runServer() error {
	done := make(chan error, len(stacks)+1)
	for _, s := range stacks {
		l, err := rdmanet.Listen("tcp", "127.0.0.1:0")
		if err != nil {
			return err
		}
		fmt.Println(l.Addr())
		go func() { done <- s.serve(l) }()
	}
	// Standard input ends with the parent, however that exits.
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		done <- err
	}()
	return <-done
}

// runClient starts this program again as the server, and calls it.
func runClient() error {
	self, err := os.Executable()
	if err != nil {
		return err
	}
	server := exec.Command(self, "-serve")
	server.Stderr = os.Stderr
	stdin, err := server.StdinPipe()
	if err != nil {
		return err
	}
	stdout, err := server.StdoutPipe()
	if err != nil {
		return err
	}
	if err := server.Start(); err != nil {
		return err
	}
	defer func() {
		_ = stdin.Close()
		_ = server.Wait() // The server prints its own errors.
	}()

	addresses := bufio.NewScanner(stdout)
	for _, s := range stacks {
		if !addresses.Scan() {
			return fmt.Errorf("the %s server did not start", s.name)
		}
		if err := report(s, addresses.Text()); err != nil {
			return fmt.Errorf("%s: %w", s.name, err)
		}
	}
	return nil
}

// report calls one stack's server and prints the outcome.
func report(s stack, address string) error {
	c, err := s.connect(address)
	if err != nil {
		return err
	}
	defer c.Close()
	roundTrip, err := medianRoundTrip(c)
	if err != nil {
		return err
	}

	info := c.inspect()
	fmt.Printf("%-5s  %-4s  %7.1f µs per round trip\n", s.name, info.Transport, roundTrip.Seconds()*1e6)
	if info.Reason != nil {
		fmt.Printf("       reason: %v\n", info.Reason)
	}
	return nil
}

// medianRoundTrip connects with one call, then times calls for a moment.
func medianRoundTrip(c client) (time.Duration, error) {
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()
	if err := c.call(ctx); err != nil {
		return 0, err
	}

	var times []time.Duration
	for begin := time.Now(); len(times) < 5 || time.Since(begin) < 200*time.Millisecond; {
		start := time.Now()
		if err := c.call(ctx); err != nil {
			return 0, err
		}
		times = append(times, time.Since(start))
	}
	slices.Sort(times)
	return times[len(times)/2], nil
}
