package pgas

import (
	"bytes"
	"context"
	"iter"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// Map is a hash map that is spread over ranks, and grows within their heaps. A
// method that takes a key takes effect at one moment between its call and its return.
type Map[K, V any] struct {
	shards
	keys   codec[K]
	values codec[V]
}

func newMap[K, V any]() (m *Map[K, V], signature string, err error) {
	m = new(Map[K, V])
	if m.keys, err = newCodec[K](); err == nil {
		m.values, err = newCodec[V]()
	}
	return m, "Map from " + m.keys.signature + " to " + m.values.signature, err
}

// NewMap makes an empty map on the given ranks, or if there is none on all.
func NewMap[K, V any](ctx context.Context, g *Group, ranks ...Rank) (*Map[K, V], error) {
	m, signature, err := newMap[K, V]()
	if err == nil {
		err = m.create(ctx, g, signature, ranks)
	}
	return unlessError(m, err)
}

// OpenMap returns a map that any rank has made.
func OpenMap[K, V any](ctx context.Context, g *Group, id ID) (*Map[K, V], error) {
	m, signature, err := newMap[K, V]()
	if err == nil {
		err = m.open(ctx, g, signature, id)
	}
	return unlessError(m, err)
}

// Load returns a key's value, and whether it has one.
func (m *Map[K, V]) Load(ctx context.Context, key K) (value V, ok bool, err error) {
	return load(ctx, &m.shards, &m.values, m.keys.encode(&key))
}

func (m *Map[K, V]) store(ctx context.Context, key K, value V, when message.Condition, expect []byte) (message.Reply, error) {
	return m.callFor(ctx, message.Request{Op: message.Store, A: when, Key: m.keys.encode(&key), Value: m.values.encode(&value), Expect: expect})
}

// Store sets a key's value.
func (m *Map[K, V]) Store(ctx context.Context, key K, value V) error {
	_, err := m.store(ctx, key, value, message.Always, nil)
	return err
}

// LoadOrStore returns the key's value if it has one, and otherwise stores and
// returns the given one.
func (m *Map[K, V]) LoadOrStore(ctx context.Context, key K, value V) (actual V, loaded bool, err error) {
	reply, err := m.store(ctx, key, value, message.IfAbsent, nil)
	if err == nil && reply.Status == message.OK {
		return value, false, nil
	}
	return found(&m.values, reply, err)
}

// CompareAndSwap stores value if the key's value is old, and reports whether it did.
func (m *Map[K, V]) CompareAndSwap(ctx context.Context, key K, old, value V) (bool, error) {
	reply, err := m.store(ctx, key, value, message.IfEqual, m.values.encode(&old))
	return err == nil && reply.Status == message.OK, err
}

// Update stores what change makes of the key's value, and returns that. If
// another change gets in between, it calls change again.
func (m *Map[K, V]) Update(ctx context.Context, key K, change func(old V, ok bool) V) (value V, err error) {
	var zero V
	old, ok, err := m.Load(ctx, key)
	for err == nil {
		when, expect := message.IfAbsent, []byte(nil)
		if ok {
			when, expect = message.IfEqual, bytes.Clone(m.values.encode(&old))
		}
		value = change(old, ok)
		var reply message.Reply
		if reply, err = m.store(ctx, key, value, when, expect); err == nil && reply.Status == message.OK {
			return value, nil
		}
		old, ok, err = found(&m.values, reply, err)
	}
	return zero, err
}

// Delete removes a key, and returns its value and whether it had one.
func (m *Map[K, V]) Delete(ctx context.Context, key K) (value V, ok bool, err error) {
	reply, err := m.callFor(ctx, message.Request{Op: message.Delete, Key: m.keys.encode(&key)})
	return found(&m.values, reply, err)
}

// All returns an iterator that fetches the entries in batches and in no order, and
// a function that returns the error that ended its last run. It yields no key
// twice, and every key that stays in the map meanwhile.
func (m *Map[K, V]) All(ctx context.Context) (all iter.Seq2[K, V], err func() error) {
	var failure error
	return func(yield func(K, V) bool) {
		failure = m.scan(ctx, func(key, value []byte) bool { return yield(m.keys.decode(key), m.values.decode(value)) })
	}, func() error { return failure }
}
