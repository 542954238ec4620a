package pgas

import (
	"context"
	"errors"
	"fmt"
	"sync"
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
	lent bool // data is in a registered region, which must not wait for another rank's processor

	op                      rma.Op
	width                   uint8
	operand, comparand, old uint64
}

func (a *access) size() int { return len(a.data) + int(a.width) }

// maxAtOnce is the longest copy that the caller's goroutine makes itself.
const maxAtOnce = 64 << 10

// access waits for a connection no longer than ctx lasts. In a hurry it does
// nothing that would wait or take long, and returns errMustWait or a *flight.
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
	err = p.access(a, hurry)
	if flightOf(err) == nil {
		p.release()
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

var requests = sync.Pool{New: func() any { return new(rma.Request) }}

// access does one operation on the rank's memory.
func (p *peer) access(a *access, hurry bool) error {
	r, _ := requests.Get().(*rma.Request)
	r.DirectOnly = a.lent
	for {
		w, err := p.window(context.Background(), a.at, a.size(), hurry)
		if err != nil {
			return err
		}
		switch err = a.start(p.endpoint, w.key.At(int64(a.at.offset()-w.base)), r); {
		case err == nil && hurry && r.Err() != nil:
			return &flight{peer: p, window: w, request: r, access: *a}
		case err == nil:
			return p.finish(a, w, r)
		case errors.Is(err, rma.ErrRevoked): // nothing was touched, and the address may be another region's by now
			p.windows.replace(w.span, nil)
		case hurry:
			return errMustWait
		default:
			return p.explain(a, w, err)
		}
	}
}

// finish waits for an access that has been started.
func (p *peer) finish(a *access, w *window, r *rma.Request) error {
	err := r.Wait(context.Background())
	a.old = rma.Atomic[uint64]{}.Old(r)
	requests.Put(r)
	switch {
	case err != nil:
		return p.explain(a, w, err)
	case a.kind == putAccess:
		p.peers.group.bytesPut.Add(uint64(len(a.data)))
	case a.kind == getAccess:
		p.peers.group.bytesGot.Add(uint64(len(a.data)))
	}
	return nil
}

// explain returns why an access has failed. It is not made again, since a part may
// have taken effect, and the address may be another region's by now.
func (p *peer) explain(a *access, w *window, err error) error {
	switch {
	case errors.Is(err, rma.ErrPeerLost), errors.Is(err, rma.ErrClosed):
		return p.failure(context.Background(), err)
	case errors.Is(err, rma.ErrRevoked):
		// The owner also revokes its keys when it closes its group, or counts this rank as lost.
		p.windows.replace(w.span, nil)
		if _, why := p.window(context.Background(), a.at, a.size(), false); why != nil && !errors.Is(why, ErrBadAddress) {
			return why
		}
		return fmt.Errorf("%w: the region at %v was unregistered during the operation", ErrBadAddress, a.at)
	case errors.Is(err, rma.ErrUncertain):
		return fmt.Errorf("%w: this process stood still in the middle of it, while the page at %v was taken from a lost rank", ErrUncertain, a.at)
	default:
		return fmt.Errorf("pgas: at %v: %w", a.at, err)
	}
}

// flight is an access that was started in a hurry, and has not succeeded at once
// after all. Whoever gets it as an error must call finish, which may wait.
type flight struct {
	peer    *peer // which it is a user of
	window  *window
	request *rma.Request
	access  access
	local   *segment // which it is a user of, if the access is a copy
}

func (*flight) Error() string { return errMustWait.Error() }

func (*flight) Unwrap() error { return errMustWait }

func flightOf(err error) *flight {
	f, _ := err.(*flight) //nolint:errorlint // It is never wrapped.
	return f
}

func (f *flight) finish() error {
	defer f.peer.release()
	if f.local != nil {
		defer f.local.users.Done()
	}
	f.peer.recheck(f.window)
	return f.peer.finish(&f.access, f.window, f.request)
}

// start has touched no memory if it fails.
func (a *access) start(e *rma.Endpoint, at rma.Addr, r *rma.Request) (err error) {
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
