package pgas

import (
	"context"
	"sync/atomic"
	"unsafe"

	"github.com/go-rdma/rdma/rdmanet/rma"
)

type accessKind uint8

const (
	putAccess accessKind = iota + 1
	getAccess
	atomicAccess
)

// access is a put, a get or an atomic operation on the memory of any one rank.
type access struct {
	kind accessKind
	at   Addr
	data []byte

	op                      rma.Op
	width                   uint8
	operand, comparand, old uint64
}

func (a *access) size() int { return len(a.data) + int(a.width) }

// maxAtOnce is the longest copy that the caller's goroutine makes itself.
const maxAtOnce = 64 << 10

// access waits for a connection no longer than ctx lasts. In a hurry it does
// nothing that would wait or take long, and returns errMustWait.
func (g *Group) access(ctx context.Context, a *access, hurry bool) error {
	if hurry && a.size() > maxAtOnce {
		return errMustWait
	}
	if a.at.Rank() == g.Rank() {
		s, memory, err := g.space.hold(a.at, a.size())
		if err == nil {
			a.locally(memory)
			s.users.Done()
		}
		return err
	}
	p, err := g.peerFor(ctx, a.at.Rank(), hurry)
	if err != nil {
		return err
	}
	defer p.release()
	if err = p.access(a, hurry); err == nil && a.kind == putAccess {
		g.bytesPut.Add(uint64(len(a.data)))
	} else if err == nil && a.kind == getAccess {
		g.bytesGot.Add(uint64(len(a.data)))
	}
	return err
}

func (g *Group) peerFor(ctx context.Context, rank Rank, hurry bool) (*peer, error) {
	if !hurry {
		return g.peers.acquire(ctx, rank)
	}
	if p := g.peers.atHand(rank); p != nil {
		return p, nil
	}
	return nil, errMustWait
}

func (a *access) remotely(e *rma.Endpoint, at rma.Addr, r *rma.Request) (err error) {
	switch {
	case a.kind == putAccess:
		err = e.Put(at, a.data, r)
	case a.kind == getAccess:
		err = e.Get(a.data, at, r)
	case a.width == 4:
		err = rma.AtomicAt[uint32](e, at).Start(a.op, uint32(a.operand), uint32(a.comparand), r)
	default:
		err = rma.AtomicAt[uint64](e, at).Start(a.op, a.operand, a.comparand, r)
	}
	if err == nil {
		err = r.Wait(context.Background())
		a.old = rma.Atomic[uint64]{}.Old(r)
	}
	return err
}

func (a *access) locally(memory []byte) {
	switch word := unsafe.Pointer(unsafe.SliceData(memory)); {
	case a.kind == putAccess:
		copy(memory, a.data)
	case a.kind == getAccess:
		copy(a.data, memory)
	case a.width == 4:
		a.old = uint64(modify((*atomic.Uint32)(word), a.op, uint32(a.operand), uint32(a.comparand)))
	default:
		a.old = modify((*atomic.Uint64)(word), a.op, a.operand, a.comparand)
	}
}

func modify[T uint32 | uint64, W interface {
	Load() T
	CompareAndSwap(old, next T) bool
}](word W, op rma.Op, operand, comparand T) T {
	for {
		old := word.Load()
		next := [...]T{
			rma.Add: old + operand, rma.Swap: operand, rma.CompareAndSwap: operand,
			rma.And: old & operand, rma.Or: old | operand, rma.Xor: old ^ operand,
		}[op]
		if op == rma.CompareAndSwap && old != comparand || word.CompareAndSwap(old, next) {
			return old
		}
	}
}
