package main

import (
	"context"
	"encoding/binary"
	"fmt"
	"log"
	"net/netip"
	"os"

	"github.com/go-rdma/rdma/verbs"
)

// A server offers memory, and a client reads it while the server does nothing.
// Set RDMA_ADDR to an IP address of this host's RDMA device.
func main() {
	ctx := context.Background()
	group := must(verbs.NewGroup(verbs.GroupConfig{}))
	defer group.Close()
	listener := must(group.Listen(netip.AddrPortFrom(must(netip.ParseAddr(os.Getenv("RDMA_ADDR"))), 0)))

	served := make(chan struct{})
	defer func() { <-served }()
	go func() {
		defer close(served)
		var offered *verbs.MemoryRegion
		server := must(listener.Accept(ctx, verbs.EndpointConfig{
			// What Prepare returns travels with the answer to the client.
			Prepare: func(e *verbs.Endpoint) ([]byte, error) {
				offered = must(e.Allocate(4096, verbs.AccessLocalWrite|verbs.AccessRemoteRead))
				copy(offered.Bytes(), "hello, world")
				where := binary.BigEndian.AppendUint64(nil, uint64(offered.RemoteAddr()))
				return binary.BigEndian.AppendUint32(where, uint32(offered.RemoteKey())), nil
			},
		}))
		defer offered.Close()
		defer server.Close()
		<-server.Done()
	}()

	client := must(group.Dial(ctx, listener.Addr(), verbs.EndpointConfig{}))
	defer client.Close()
	addr := verbs.RemoteAddr(binary.BigEndian.Uint64(client.PeerData()))
	key := verbs.RemoteKey(binary.BigEndian.Uint32(client.PeerData()[8:]))
	local := must(client.Allocate(4096, verbs.AccessLocalWrite))
	defer local.Close()

	// Prepare one read, and post it twice with different offsets.
	list := must(verbs.NewSendList(1))
	defer list.Close()
	word := local.Bytes()[:5]
	list.Set(0, verbs.SendRequest{Op: verbs.OpRead, Flags: verbs.SendSignaled, Data: word, Key: local.LocalKey()})
	for _, offset := range []verbs.RemoteAddr{0, 7} {
		list.SetRemote(0, addr+offset, key)
		must(client.PostSends(list, 1))
		must(client.Next(ctx))
		fmt.Printf("%s\n", word)
	}
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
