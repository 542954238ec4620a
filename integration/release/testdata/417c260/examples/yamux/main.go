// Command yamux carries several yamux streams on one rdmanet connection to an
// echo server that it starts itself.
package main

import (
	"flag"
	"fmt"
	"io"
	"log"
	"net"

	"github.com/hashicorp/yamux"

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
	defer l.Close()
	go serve(l)

	c, err := rdmanet.Dial("tcp", l.Addr().String()) // In place of net.Dial.
	if err != nil {
		return err
	}
	defer c.Close()
	session, err := yamux.Client(c, nil)
	if err != nil {
		return err
	}
	defer session.Close()

	for _, word := range []string{"one", "two", "three"} {
		reply, err := echo(session, word)
		if err != nil {
			return err
		}
		fmt.Printf("%s over %s\n", reply, rdmanet.Inspect(c).Transport)
	}
	return nil
}

// echo sends text on a stream of its own and returns what comes back.
func echo(session *yamux.Session, text string) ([]byte, error) {
	stream, err := session.Open()
	if err != nil {
		return nil, err
	}
	defer stream.Close()
	if _, err := io.WriteString(stream, text); err != nil {
		return nil, err
	}
	reply := make([]byte, len(text))
	_, err = io.ReadFull(stream, reply)
	return reply, err
}

// serve echoes every stream of one client.
func serve(l net.Listener) {
	c, err := l.Accept()
	if err != nil {
		log.Print(err)
		return
	}
	defer c.Close()
	session, err := yamux.Server(c, nil)
	if err != nil {
		log.Print(err)
		return
	}
	for {
		stream, err := session.Accept()
		if err != nil {
			return // The client has left.
		}
		go func() {
			defer stream.Close()
			_, _ = io.Copy(stream, stream)
		}()
	}
}
