package rma

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/memfd"
)

// exposure is a region as its owner has exposed it to one peer.
type exposure struct {
	endpoint  *Endpoint
	region    *Region
	key       Key
	rights    Rights
	pinned    *rc.Keys // if the peer's card was given it
	shared    bool     // the peer has been passed its memory
	slot      slot     // in the access table, if it is shared
	offloaded bool     // under the region's lock

	// Under the endpoint's lock.
	known, dropped, offCard answer
	mapped                  bool // as the peer has said

	// revoked shuts the agent out. It is set under the endpoint's lock.
	revoked atomic.Bool

	leftMapping       atomic.Pointer[time.Time] // when the peer was told to begin no more accesses there
	unpinning, ending sync.Once
	ended             chan struct{}
}

// Expose lets the peer use a region with the given rights, and returns the key
// for it. The key works once Expose has returned, however it reaches the peer. A
// region can be exposed any number of times, to any number of peers.
//
// Where the region cannot be pinned or shared, or the peer is another user on this
// host and the rights lack [MapAnyUser], the peer's operations still work, through
// this process. [Endpoint.Direct] tells the peer which it is.
func (e *Endpoint) Expose(ctx context.Context, region *Region, rights Rights) (Key, error) {
	if rights&accessRights == 0 || rights&^knownRights != 0 {
		return Key{}, fmt.Errorf("%w to use the region: expose it with Read, Write or Modify, not with %v", ErrNoRight, rights)
	}
	if err := e.beginAnnouncing(ctx); err != nil {
		return Key{}, err
	}
	x := e.newExposure(region, rights)
	if err := x.publish(); err != nil {
		e.endAnnouncing()
		return Key{}, err
	}
	select {
	case <-x.known.came:
		return x.key, nil
	case <-x.ended:
		return Key{}, e.errOr(ErrClosed)
	case <-ctx.Done():
		_ = e.Revoke(ctx, x.key)
		return Key{}, ctx.Err()
	}
}

func (e *Endpoint) newExposure(region *Region, rights Rights) *exposure {
	x := &exposure{endpoint: e, region: region, rights: rights, ended: make(chan struct{})}
	x.known.expect()
	return x
}

// beginAnnouncing waits until a peer on shared memory can hold one more descriptor.
// Its acknowledgement ends the announcement, even if Expose has given up by then.
func (e *Endpoint) beginAnnouncing(ctx context.Context) error {
	if e.files == nil {
		return nil
	}
	select {
	case e.announcing <- struct{}{}:
		return nil
	case <-e.ended:
		return e.Err()
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (e *Endpoint) endAnnouncing() {
	select {
	case <-e.announcing:
	default:
	}
}

func (e *Endpoint) errOr(otherwise error) error {
	if err := e.Err(); err != nil {
		return err
	}
	return otherwise
}

// publish enters the exposure with its region and its endpoint, and tells the peer.
func (x *exposure) publish() error {
	e, r := x.endpoint, x.region
	r.mu.Lock()
	closed := r.closed
	if !closed {
		r.hold()
	}
	r.mu.Unlock()
	if closed {
		return ErrClosed
	}
	r.fencing.RLock()
	if e.device != nil && x.rights&Guarded == 0 {
		x.pinned = e.device.expose(r, x.rights)
	}
	e.mu.Lock()
	err := x.enter()
	e.mu.Unlock()
	r.fencing.RUnlock()
	if err != nil {
		x.end()
	}
	return err
}

func (x *exposure) enter() error {
	e, r := x.endpoint, x.region
	r.mu.Lock()
	defer r.mu.Unlock()
	switch {
	case e.err != nil:
		return e.err
	case r.closed:
		return ErrClosed
	case len(e.exposures) == maxExposures:
		return fmt.Errorf("%w: an endpoint exposes at most %d regions; revoke some", ErrOutOfRange, maxExposures)
	}
	if err := x.chooseAtomics(); err != nil {
		return err
	}
	e.lastExposure++
	x.key = Key{owner: e.self, id: e.lastExposure, size: int64(r.size)}
	r.exposures[x], e.exposures[x.key.id] = struct{}{}, x

	h := header{kind: frameExpose, detail: uint8(x.rights), id: uint64(x.key.id), a: uint64(r.size)}
	if !x.offloaded {
		h.detail &^= uint8(OffloadAtomics)
	}
	if x.pinned != nil {
		h.b, h.c = uint64(x.pinned.Addr), byCard|uint64(x.pinned.Remote)
	} else if file, ok := x.share(); ok {
		h.b, h.c = uint64(file), byMemory|uint64(x.slot)
	}
	e.output.send(frame{header: h})
	return nil
}

// share passes the region's file to a peer on shared memory that may have it.
func (x *exposure) share() (file memfd.ID, ok bool) {
	e, r := x.endpoint, x.region
	trusted := e.files != nil && x.rights&Guarded == 0 && (x.rights&MapAnyUser != 0 || e.files.SameUser())
	// After a fence the file no longer holds all of the region.
	if !trusted || r.generation() != 0 || e.shareTable() != nil {
		return 0, false
	}
	if x.slot, ok = e.table.open(x.key.id); !ok {
		return 0, false
	}
	file, err := e.files.Send(r.memory, x.rights.writes())
	x.shared = err == nil
	return file, x.shared
}

func (r Rights) writes() bool { return r&(Write|Modify) != 0 }

// chooseAtomics keeps a card's atomics and processors' off one region. The caller
// holds the region's lock.
func (x *exposure) chooseAtomics() error {
	r, d := x.region, x.endpoint.device
	switch {
	case x.rights&Modify == 0:
	case x.pinned != nil && !d.stopped && d.offloads(x.rights) && !r.byProcessor && (r.offloaded == 0 || r.card == d.name):
		x.offloaded, r.card = true, d.name
		r.offloaded++
	default:
		return x.claimProcessor()
	}
	return nil
}

// claimProcessor lets processors do the region's atomics from now on, unless
// another peer's card may be at it. The caller holds the region's lock.
func (x *exposure) claimProcessor() error {
	r := x.region
	x.endOffload()
	if r.offloaded > 0 {
		return ErrOffloaded
	}
	r.byProcessor = true
	return nil
}

func (x *exposure) endOffload() {
	if x.offloaded {
		x.offloaded = false
		x.region.offloaded--
	}
}

// endOffloads records that the peer's card can no longer reach any region.
func (e *Endpoint) endOffloads() {
	for _, x := range e.exposures {
		x.region.mu.Lock()
		x.endOffload()
		x.region.mu.Unlock()
	}
}
