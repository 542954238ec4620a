package pgas

import (
	"context"
	"iter"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// sequence is what a Vector and a Deque have in common.
type sequence[T any] struct {
	container
	elements codec[T]
}

func (s *sequence[T]) create(ctx context.Context, g *Group, kind string, rank Rank) (err error) {
	if s.elements, err = newCodec[T](); err != nil {
		return err
	}
	s.group = g
	return s.container.create(ctx, rank, message.Ring, uint64(s.elements.size), kind+" of "+s.elements.signature, nil)
}

func (s *sequence[T]) open(ctx context.Context, g *Group, kind string, id ID) (err error) {
	if s.elements, err = newCodec[T](); err != nil {
		return err
	}
	s.container = container{g, id}
	_, err = s.container.open(ctx, kind+" of "+s.elements.signature)
	return err
}

func (s *sequence[T]) take(ctx context.Context, op message.Op, i int, end message.End) (T, bool, error) {
	reply, err := s.call(ctx, message.Request{Op: op, A: uint64(i), B: end})
	return found(&s.elements, reply, err)
}

func (s *sequence[T]) give(ctx context.Context, op message.Op, i int, end message.End, v T) error {
	_, err := s.call(ctx, message.Request{Op: op, A: uint64(i), B: end, Value: s.elements.encode(&v)})
	return err
}

// Len returns the number of elements.
func (s *sequence[T]) Len(ctx context.Context) (int, error) {
	reply, err := s.call(ctx, message.Request{Op: message.Len})
	return int(reply.A), err
}

// At returns the element at an index.
func (s *sequence[T]) At(ctx context.Context, i int) (T, error) {
	v, _, err := s.take(ctx, message.At, i, 0)
	return v, err
}

// Set replaces the element at an index.
func (s *sequence[T]) Set(ctx context.Context, i int, v T) error {
	return s.give(ctx, message.Set, i, 0, v)
}

// Insert puts v at an index from zero to the length, and moves later elements up.
func (s *sequence[T]) Insert(ctx context.Context, i int, v T) error {
	return s.give(ctx, message.Insert, i, 0, v)
}

// Delete removes the element at an index, and returns it.
func (s *sequence[T]) Delete(ctx context.Context, i int) (T, error) {
	v, _, err := s.take(ctx, message.Remove, i, 0)
	return v, err
}

// PushBack adds v at the end.
func (s *sequence[T]) PushBack(ctx context.Context, v T) error {
	return s.give(ctx, message.Insert, 0, message.Back, v)
}

// PopBack removes the last element, and reports whether there was one.
func (s *sequence[T]) PopBack(ctx context.Context) (v T, ok bool, err error) {
	return s.take(ctx, message.Remove, 0, message.Back)
}

// Index returns the first index of v, or -1.
func (s *sequence[T]) Index(ctx context.Context, v T) (int, error) {
	reply, err := s.call(ctx, message.Request{Op: message.Index, Value: s.elements.encode(&v)})
	if err != nil || reply.Status == message.Absent {
		return -1, err
	}
	return int(reply.A), nil
}

// Clear removes all elements, and frees their memory.
func (s *sequence[T]) Clear(ctx context.Context) error {
	_, err := s.call(ctx, message.Request{Op: message.Clear})
	return err
}

// Destroy frees the container, for all ranks.
func (s *sequence[T]) Destroy(ctx context.Context) error {
	_, err := s.call(ctx, message.Request{Op: message.Destroy})
	return err
}

// All returns an iterator that fetches the elements in batches, and a function
// that returns the error that ended its last run. It goes by index, so it misses
// or repeats elements that move meanwhile.
func (s *sequence[T]) All(ctx context.Context) (all iter.Seq[T], err func() error) {
	var failure error
	return func(yield func(T) bool) {
		for i := uint64(0); ; {
			var reply message.Reply
			if reply, failure = s.call(ctx, message.Request{Op: message.Range, A: i}); failure != nil || len(reply.Data) == 0 {
				return
			}
			if !items(reply.Data, func(item []byte) bool { i++; return yield(s.elements.decode(item)) }) {
				return
			}
		}
	}, func() error { return failure }
}

// Vector is an array that grows at its end, in the heap of one rank. Each of its
// methods but All takes effect at one moment between its call and its return.
type Vector[T any] struct{ sequence[T] }

// NewVector makes an empty vector on a rank.
func NewVector[T any](ctx context.Context, g *Group, rank Rank) (*Vector[T], error) {
	v := new(Vector[T])
	return unlessError(v, v.create(ctx, g, "Vector", rank))
}

// OpenVector returns a vector that any rank has made.
func OpenVector[T any](ctx context.Context, g *Group, id ID) (*Vector[T], error) {
	v := new(Vector[T])
	return unlessError(v, v.open(ctx, g, "Vector", id))
}

// Deque is a [Vector] that grows at both ends.
type Deque[T any] struct{ sequence[T] }

// NewDeque makes an empty deque on a rank.
func NewDeque[T any](ctx context.Context, g *Group, rank Rank) (*Deque[T], error) {
	d := new(Deque[T])
	return unlessError(d, d.create(ctx, g, "Deque", rank))
}

// OpenDeque returns a deque that any rank has made.
func OpenDeque[T any](ctx context.Context, g *Group, id ID) (*Deque[T], error) {
	d := new(Deque[T])
	return unlessError(d, d.open(ctx, g, "Deque", id))
}

// PushFront adds v at the start.
func (d *Deque[T]) PushFront(ctx context.Context, v T) error {
	return d.give(ctx, message.Insert, 0, message.Front, v)
}

// PopFront removes the first element, and reports whether there was one.
func (d *Deque[T]) PopFront(ctx context.Context) (v T, ok bool, err error) {
	return d.take(ctx, message.Remove, 0, message.Front)
}

func unlessError[C any](c *C, err error) (*C, error) {
	if err != nil {
		return nil, err
	}
	return c, nil
}
