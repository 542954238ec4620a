//go:build linux

package main

import (
	"context"
	"fmt"
	"io"
	"os"

	"github.com/go-rdma/rdma/internal/testkit/lab/agent"
)

// runCommands runs one shell command in each guest. The last one has standard
// output to itself, and its end is the end of the run. So is a failure of the
// first, which is commonly a server.
func runCommands(ctx context.Context, o options, files string) error {
	dir, err := os.Getwd()
	if err != nil {
		return err
	}
	l, err := bootLab(ctx, o, files)
	if err != nil {
		return err
	}
	ctx, cancel := o.limit(ctx)
	defer cancel()

	ended := make(chan error, len(o.args))
	for i, command := range o.args {
		last := i == len(o.args)-1
		var stdout, stderr io.Writer = o.stdout, os.Stderr
		if !last {
			stderr = &lineWriter{line: func(s string) { fmt.Fprintf(os.Stderr, "[%d] %s", i+1, s) }}
			stdout = stderr
		}
		p, err := l.guests[i].start(agent.Command{Argv: []string{"bash", "-c", command}, Dir: dir}, stdout, stderr)
		if err != nil {
			ended <- err
			break
		}
		p.CloseInput()
		go func() {
			if err := p.Wait(); err != nil {
				ended <- fmt.Errorf("the command on host %d: %w", i+1, err)
			} else if last {
				ended <- nil
			}
		}()
	}
	select {
	case err = <-ended:
	case <-ctx.Done():
		err = context.Cause(ctx)
	}
	l.stop(err != nil)
	return err
}
