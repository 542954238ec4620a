//go:build library

package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"

	"github.com/go-rdma/rdma/integration/buildstep/testdata/ways/early"
	"github.com/go-rdma/rdma/rdmanet"
)

func init() {
	// engines connects package net and the library to each other, and prints what the library knows.
	commands["engines"] = func([]string) {
		type (
			listen = func(network, address string) (net.Listener, error)
			dial   = func(network, address string) (net.Conn, error)
		)
		wrapped := func(network, address string) (net.Listener, error) {
			return rdmanet.Wrap(must(net.Listen(network, address))), nil
		}
		for _, listen := range []listen{net.Listen, rdmanet.Listen, wrapped} {
			for _, dial := range []dial{net.Dial, rdmanet.Dial} {
				l := must(listen("tcp", "127.0.0.1:0"))
				a, b := must(dial("tcp", l.Addr().String())), must(l.Accept())
				must(whileSending(b, payload, func() { must(a.Write(make([]byte, payload))) }))
				fmt.Print(rdmanet.Inspect(a).Transport, " ", rdmanet.Inspect(b).Transport, ", ")
			}
		}
		var opened, read uint64
		for _, t := range rdmanet.Stats().Transports {
			opened, read = opened+t.Opened, read+t.BytesRead
		}
		fmt.Println(opened, "opened,", (read+rdmanet.Stats().OverflowRead)/payload, "read")
	}

	// early uses a connection that is older than the library's init, beside a younger one.
	commands["early"] = func([]string) {
		data := make([]byte, payload)
		random := rand.NewChaCha8([32]byte{7})
		random.Read(data)
		a, b := tcpPair()
		for _, pair := range [][2]net.Conn{early.Pair, {a, b}} {
			c := pair[0].(*net.TCPConn)
			go io.Copy(pair[1], pair[1])
			keepBusy(c, random)
			fmt.Print(rdmanet.Inspect(c).Code == rdmanet.ReasonUnmanaged)
			for _, way := range []string{"read", "readv", "File"} {
				fmt.Print(" ", string(must(ways[way](c, data))) == string(data))
			}
			fmt.Println()
		}
	}
}
