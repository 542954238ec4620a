package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/netip"

	"github.com/go-rdma/rdma/verbs"
)

// ping sends count pings, or pings for ever if that is zero.
func ping(ctx context.Context, group *verbs.Group, server netip.AddrPort, count, size uint, out io.Writer) error {
	var s session
	defer s.close()
	const access = verbs.AccessLocalWrite | verbs.AccessRemoteRead | verbs.AccessRemoteWrite
	if _, err := group.Dial(ctx, server, s.config(2*int(size), access)); err != nil {
		return err
	}
	source, sink := s.data.Bytes()[:size], s.data.Bytes()[size:]
	for n := uint(0); count == 0 || n < count; n++ {
		compose(source, n)
		for _, offset := range []uint{0, size} {
			err := s.send(ctx, offer{s.data.RemoteAddr() + verbs.RemoteAddr(offset), s.data.RemoteKey(), uint32(size)})
			if err == nil {
				_, err = s.receive(ctx)
			}
			if err != nil {
				return fmt.Errorf("ping %d: %w", n, err)
			}
		}
		if !bytes.Equal(source, sink) {
			return fmt.Errorf("ping %d came back changed, as %q", n, sink)
		}
		fmt.Fprintf(out, "ping data: %s\n", sink[:size-1])
	}
	return nil
}

// compose fills text as rdma-core does: with the ping's number, the characters
// from A to z starting one later each time, and a zero byte.
func compose(text []byte, n uint) {
	const letters = 'z' - 'A' + 1
	rest := text[copy(text, fmt.Sprintf("rdma-ping-%d: ", n)):]
	for i := range rest {
		rest[i] = 'A' + byte((n+uint(i))%letters)
	}
	text[len(text)-1] = 0
}
