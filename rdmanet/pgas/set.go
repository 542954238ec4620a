package pgas

import (
	"context"
	"iter"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// Set is a [Map] without values.
type Set[K any] struct {
	shards
	keys codec[K]
}

func newSet[K any]() (s *Set[K], signature string, err error) {
	s = new(Set[K])
	s.keys, err = newCodec[K]()
	return s, "Set of " + s.keys.signature, err
}

// NewSet makes an empty set on the given ranks, or if there is none on all.
func NewSet[K any](ctx context.Context, g *Group, ranks ...Rank) (*Set[K], error) {
	s, signature, err := newSet[K]()
	if err == nil {
		err = s.create(ctx, g, signature, ranks)
	}
	return unlessError(s, err)
}

// OpenSet returns a set that any rank has made.
func OpenSet[K any](ctx context.Context, g *Group, id ID) (*Set[K], error) {
	s, signature, err := newSet[K]()
	if err == nil {
		err = s.open(ctx, g, signature, id)
	}
	return unlessError(s, err)
}

// Add adds a key, and reports whether it is new.
func (s *Set[K]) Add(ctx context.Context, key K) (added bool, err error) {
	reply, err := s.callFor(ctx, message.Request{Op: message.Store, A: message.IfAbsent, Key: s.keys.encode(&key)})
	return err == nil && reply.Status == message.OK, err
}

var nothing codec[struct{}]

// Contains reports whether the set has a key.
func (s *Set[K]) Contains(ctx context.Context, key K) (bool, error) {
	_, ok, err := load(ctx, &s.shards, &nothing, s.keys.encode(&key))
	return ok, err
}

// Delete removes a key, and reports whether it was there.
func (s *Set[K]) Delete(ctx context.Context, key K) (deleted bool, err error) {
	reply, err := s.callFor(ctx, message.Request{Op: message.Delete, Key: s.keys.encode(&key)})
	return err == nil && reply.Status == message.OK, err
}

// All is [Map.All] for the keys.
func (s *Set[K]) All(ctx context.Context) (all iter.Seq[K], err func() error) {
	var failure error
	return func(yield func(K) bool) {
		failure = s.scan(ctx, func(key, _ []byte) bool { return yield(s.keys.decode(key)) })
	}, func() error { return failure }
}
