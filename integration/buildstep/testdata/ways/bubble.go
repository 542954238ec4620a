//go:build go1.25

package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"testing"
	"testing/synctest"
)

func init() {
	commands["bubble"] = func([]string) {
		os.Args = os.Args[:1]
		testing.Main(func(_, _ string) (bool, error) { return true, nil }, []testing.InternalTest{{Name: "bubble", F: inBubbles}}, nil, nil)
	}
}

// inBubbles makes the process's first connection in a bubble, and uses a later one in another.
func inBubbles(t *testing.T) {
	greet := func(a, b net.Conn) {
		must(io.WriteString(a, "hello"))
		p := make([]byte, 5)
		must(io.ReadFull(b, p))
		fmt.Println(string(p))
	}
	synctest.Test(t, func(*testing.T) { greet(tcpPair()) })
	a, b := connected()
	synctest.Test(t, func(*testing.T) { greet(a, b) })
}
