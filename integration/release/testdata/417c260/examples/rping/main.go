// Command rping plays either side of rdma-core's rping, on package verbs.
//
//	rping -s [-v] [-a address] [-p port]
//	rping -c [-v] -a address [-p port] [-C count] [-S size]
//
// In one ping the client offers a buffer of text, and the server reads it. The
// client then offers a second buffer, and the server writes the text there. The
// server answers each offer once it has done its part, and ends with its client.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"os/signal"

	"github.com/go-rdma/rdma/verbs"
)

func main() {
	o, err := parseOptions(os.Args[1:], os.Stderr)
	if err == nil {
		err = run(o)
	}
	if err != nil && !errors.Is(err, flag.ErrHelp) {
		fmt.Fprintln(os.Stderr, "rping:", err)
		os.Exit(1)
	}
}

func run(o options) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	address, err := o.resolve(ctx)
	if err != nil {
		return err
	}
	group, err := verbs.NewGroup(verbs.GroupConfig{})
	if err != nil {
		return err
	}
	defer group.Close()
	out := io.Discard
	if o.verbose {
		out = os.Stdout
	}
	if o.server {
		err = serve(ctx, group, address, out)
	} else {
		err = ping(ctx, group, address, o.count, o.size, out)
	}
	if errors.Is(err, context.Canceled) {
		return nil // An interrupt is how a run without a count ends.
	}
	return err
}
