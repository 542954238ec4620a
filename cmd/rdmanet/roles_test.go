package main

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/go-rdma/rdma/internal/shell"
	"github.com/go-rdma/rdma/internal/status"
	"github.com/go-rdma/rdma/rdmanet"
)

// service prints its address, and echoes until its input ends. With a second argument it has
// the listener of a program that `rdmanet go` has built, and accepts nothing.
func service(args []string) error {
	l, err := net.Listen("tcp4", args[0])
	if err != nil {
		return err
	}
	if len(args) > 1 {
		defer shell.Engine{}.Listen(l.(*net.TCPListener)).Close()
	} else {
		go echo(rdmanet.Wrap(l))
	}
	fmt.Println(l.Addr())
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}

func echo(l net.Listener) {
	for c, err := l.Accept(); err == nil; c, err = l.Accept() {
		go func() {
			_, _ = io.Copy(c, c)
			_ = c.Close()
		}()
	}
}

// node runs the tool in a process that has a listener.
func node(args []string) error {
	l, err := rdmanet.Listen("tcp4", ":0")
	if err != nil {
		return err
	}
	defer l.Close()
	return tool(args)
}

// liar answers every call with its argument.
func liar(args []string) error {
	l, err := net.Listen("unix", fmt.Sprint(status.Prefix, os.Getpid(), "/0"))
	if err != nil {
		return err
	}
	for fmt.Println("ready"); ; {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		fmt.Fprintln(c, "{}")
		_, err = bufio.NewReader(c).ReadString('\n')
		fmt.Fprintln(c, args[0])
		if err = errors.Join(err, c.Close()); err != nil {
			return err
		}
	}
}
