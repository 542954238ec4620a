package object_test

import (
	"fmt"
	"log"
	"net"

	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/object"
)

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

// connect returns the two ends of a connection, which would be in two processes.
func connect() (client, server net.Conn) {
	l, err := rdmanet.Listen("tcp", "127.0.0.1:0")
	check(err)
	defer l.Close()
	client, err = rdmanet.Dial("tcp", l.Addr().String())
	check(err)
	server, err = l.Accept()
	check(err)
	return client, server
}

// Use a graph for values that the program has already, or wants to keep and change.
// Stay with protobuf if the two sides are upgraded apart, or are not both Go.
func Example_graph() {
	type Page struct {
		Name  string
		Links []*Page
	}
	client, server := connect()
	defer client.Close()
	defer server.Close()

	left, right := &Page{Name: "left"}, &Page{Name: "right"}
	left.Links, right.Links = []*Page{right}, []*Page{left}
	check(object.NewSender[*Page](client).Send(left))

	p, err := object.NewReceiver[*Page](server).Receive()
	check(err)
	fmt.Println(p.Name, p.Links[0].Name, p.Links[0].Links[0] == p)
	// Output: left right true
}

// Use an arena for values that are built to be sent, when every microsecond counts.
// It costs one copy of the block, and no allocation.
func Example_arena() {
	type Stop struct {
		Name object.String
		Next object.Ref[Stop]
	}
	client, server := connect()
	defer client.Close()
	defer server.Close()

	out, err := object.NewArena(4 << 10)
	check(err)
	stops, err := object.ViewOf[Stop](out)
	check(err)
	var first object.Ref[Stop]
	for _, name := range []string{"Harbour", "Market"} {
		ref, stop, err := stops.New()
		check(err)
		stop.Name, err = out.NewString(name)
		check(err)
		stop.Next, first = first, ref
	}
	check(object.NewArenaSender[Stop](client).Send(out, first))

	in, err := object.NewArena(4 << 10)
	check(err)
	stops, err = object.ViewOf[Stop](in)
	check(err)
	ref, err := object.NewArenaReceiver[Stop](server).Receive(in)
	check(err)
	for !ref.IsNil() {
		stop, err := stops.At(ref)
		check(err)
		name, err := in.Bytes(stop.Name)
		check(err)
		fmt.Printf("%s\n", name)
		ref = stop.Next
	}
	// Output:
	// Market
	// Harbour
}
