// Command selfdial is about the least program that uses rdmanet. It listens on
// the host given as its argument, sends itself a line, and prints the line, the
// transport and the reason's code.
package main

import (
	"bufio"
	"fmt"
	"log"
	"net"
	"os"

	"github.com/go-rdma/rdma/rdmanet"
)

func main() {
	l, err := rdmanet.Listen("tcp", net.JoinHostPort(os.Args[1], "0"))
	check(err)
	client, err := rdmanet.Dial("tcp", l.Addr().String())
	check(err)
	server, err := l.Accept()
	check(err)

	_, err = fmt.Fprintln(client, "hello")
	check(err)
	line, _, err := bufio.NewReader(server).ReadLine()
	check(err)
	info := rdmanet.Inspect(client)
	fmt.Printf("%s %v [%s]\n", line, info.Transport, info.Code)
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}
