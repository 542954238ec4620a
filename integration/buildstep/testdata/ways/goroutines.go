package main

import (
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"runtime"
	"runtime/pprof"
	"strings"
)

func init() {
	// goroutines has two of its own, with a listener and an upgraded connection open.
	commands["goroutines"] = func([]string) {
		l := must(net.Listen("tcp", "127.0.0.1:0"))
		defer l.Close()
		a, b := must(net.Dial("tcp", l.Addr().String())), must(l.Accept())
		defer a.Close()
		go io.Copy(b, b)
		keepBusy(a.(*net.TCPConn), rand.NewChaCha8([32]byte{2}))

		stacks := make([]byte, 1<<20)
		stacks = stacks[:runtime.Stack(stacks, true)]
		var profile strings.Builder
		check(pprof.Lookup("goroutine").WriteTo(&profile, 1))
		var profiled int
		must(fmt.Sscanf(profile.String(), "goroutine profile: total %d", &profiled))
		fmt.Printf("%d counted, %d stacks, %d profiled\n", runtime.NumGoroutine(), strings.Count(string(stacks), "]:\n"), profiled)
		panic("only a traceback shows the system's goroutines")
	}
}
