// Command http starts a net/http server on rdmanet and fetches a page from it.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

// connKey is the context key under which a handler finds its connection.
type connKey struct{}

func main() {
	address := flag.String("listen", "127.0.0.1:0", "`address` to listen on")
	flag.Parse()
	if err := run(*address); err != nil {
		log.Fatal(err)
	}
}

func run(address string) error {
	l, err := rdmanet.Listen("tcp", address) // In place of net.Listen.
	if err != nil {
		return err
	}
	server := &http.Server{
		Handler:           http.HandlerFunc(greet),
		ReadHeaderTimeout: 10 * time.Second,
		// Only for greet, which reports the transport.
		ConnContext: func(ctx context.Context, c net.Conn) context.Context {
			return context.WithValue(ctx, connKey{}, c)
		},
	}
	defer server.Close()
	go func() { _ = server.Serve(l) }()

	return fetch("http://" + l.Addr().String())
}

func greet(w http.ResponseWriter, r *http.Request) {
	c, _ := r.Context().Value(connKey{}).(net.Conn)
	fmt.Fprintln(w, "hello over", rdmanet.Inspect(c).Transport)
}

func fetch(url string) error {
	client := &http.Client{Transport: &http.Transport{
		DialContext:       rdmanet.DialContext,
		ForceAttemptHTTP2: true, // Any DialContext switches HTTP/2 off without this.
	}}
	defer client.CloseIdleConnections()

	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}
