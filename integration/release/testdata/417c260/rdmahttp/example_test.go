package rdmahttp_test

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"

	"github.com/go-rdma/rdma/rdmahttp"
	"github.com/go-rdma/rdma/rdmanet"
)

func ExampleNewClient() {
	l, err := rdmanet.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		log.Fatal(err)
	}
	server := &http.Server{Handler: http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprintln(w, "hello") })}
	defer server.Close()
	go func() { _ = server.Serve(l) }()

	response, err := rdmahttp.NewClient().Get("http://" + l.Addr().String())
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	_, _ = io.Copy(os.Stdout, response.Body)
	// Output: hello
}

func ExampleListenAndServe() {
	http.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprintln(w, "you came over", rdmahttp.Inspect(r).Transport)
	})
	log.Fatal(rdmahttp.ListenAndServe(&http.Server{Addr: "localhost:8080"}))
}
