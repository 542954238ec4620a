// Package early is initialized before rdmanet, since its path sorts first.
package early

import (
	"net"
	"os"
	"slices"
)

// Pair is the ends of a connection, for the command "early".
var Pair [2]net.Conn

func init() {
	if !slices.Contains(os.Args, "early") {
		return
	}
	l, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		panic(err)
	}
	Pair[0], _ = net.Dial("tcp", l.Addr().String())
	Pair[1], _ = l.Accept()
}
