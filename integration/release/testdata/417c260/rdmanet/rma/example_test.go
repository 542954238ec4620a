package rma_test

import (
	"context"
	"fmt"
	"log"

	"github.com/go-rdma/rdma/rdmanet/rma"
)

func must[T any](value T, err error) T {
	check(err)
	return value
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func Example() {
	ctx := context.Background()
	listener := must(rma.Listen("127.0.0.1:0", nil))
	defer listener.Close()
	user := must(rma.Dial(ctx, listener.Addr().String(), nil))
	defer user.Close()
	owner := must(listener.Accept(ctx)) // as a rule, in another process
	defer owner.Close()

	// The owner exposes a region, and sends its key.
	region := must(rma.Allocate(4096))
	defer region.Close()
	exposed := must(owner.Expose(ctx, region, rma.Read|rma.Write|rma.Modify))
	check(owner.Send(1, must(exposed.MarshalBinary()), nil))

	// The user receives the key.
	var request rma.Request
	var key rma.Key
	message := make([]byte, rma.KeySize)
	check(user.Receive(1, rma.ExactTag, message, &request))
	check(request.Wait(ctx))
	check(key.UnmarshalBinary(message))

	// From now on the owner's code takes no part.
	check(user.Put(key.At(8), []byte("hello"), nil))
	check(user.Flush(ctx))
	visits := must(rma.AtomicAt[uint64](user, key.At(0)).Add(ctx, 1))

	fmt.Println(string(region.Bytes()[8:13]), visits)
	// Output: hello 1
}
