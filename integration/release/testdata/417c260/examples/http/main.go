// Command http starts a net/http server on rdmanet and fetches a page from it.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/go-rdma/rdma/rdmahttp"
	"github.com/go-rdma/rdma/rdmanet"
)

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
	}
	defer server.Close()
	go func() { _ = server.Serve(l) }()

	return fetch("http://" + l.Addr().String())
}

func greet(w http.ResponseWriter, r *http.Request) {
	fmt.Fprintln(w, "hello over", rdmahttp.Inspect(r).Transport)
}

func fetch(url string) error {
	client := rdmahttp.NewClient() // In place of http.DefaultClient.
	defer client.CloseIdleConnections()

	response, err := client.Get(url)
	if err != nil {
		return err
	}
	defer response.Body.Close()
	_, err = io.Copy(os.Stdout, response.Body)
	return err
}
