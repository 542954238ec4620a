package rdmanet_test

import (
	"fmt"
	"io"
	"net"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
)

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func Example() {
	l, err := rdmanet.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer l.Close()
	go func() {
		c, err := l.Accept()
		check(err)
		defer c.Close()
		fmt.Fprint(c, "hello")
	}()

	c, err := rdmanet.Dial("tcp", l.Addr().String())
	check(err)
	defer c.Close()
	greeting, err := io.ReadAll(c)
	check(err)
	fmt.Println(string(greeting))
	// Output: hello
}

func ExampleInspect() {
	l, err := net.Listen("tcp", "127.0.0.1:0") // a server that has not been converted
	check(err)
	defer l.Close()

	c, err := rdmanet.Dial("tcp", l.Addr().String())
	check(err)
	defer c.Close()
	info := rdmanet.Inspect(c)
	fmt.Println(info.Transport, info.Reason != nil)
	// Output: tcp true
}

// A dialer that fails rather than use TCP.
func ExampleDialer() {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer l.Close()

	d := rdmanet.Dialer{
		Net:    net.Dialer{Timeout: 5 * time.Second},
		Config: rdmanet.Config{Transports: []rdmanet.Transport{rdmanet.SharedMemory, rdmanet.RDMA}},
	}
	_, err = d.Dial("tcp", l.Addr().String())
	fmt.Println(rdmanet.CodeOf(err) != "")
	// Output: true
}

func ExampleObserve() {
	stop := rdmanet.Observe(func(e rdmanet.Event) {
		if e.Kind == rdmanet.EventMoved {
			fmt.Println(e.Remote, "moved to TCP after", e.Info.Stall, "-", e.Info.Reason)
		}
	})
	defer stop()
}
