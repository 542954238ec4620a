package pgas

import (
	"context"
	"fmt"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// Malloc returns size zero bytes of a rank's heap, at a multiple of 16.
func (g *Group) Malloc(ctx context.Context, size int, rank Rank) (Addr, error) {
	if size < 0 {
		return 0, fmt.Errorf("%w: a block of %d bytes", ErrOutOfRange, size)
	}
	reply, err := g.call(ctx, rank, &message.Request{Op: message.Malloc, A: uint64(size)})
	if err != nil {
		return 0, err
	}
	return addrOf(rank, heapBase+offset(reply.A)), nil
}

// Free gives back a block from Malloc, whichever rank asked for it. No operation
// may still be using it.
func (g *Group) Free(ctx context.Context, block Addr) error {
	_, err := g.call(ctx, block.Rank(), &message.Request{Op: message.Free, A: uint64(block.offset() - heapBase)})
	return err
}
