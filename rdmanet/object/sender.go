package object

import (
	"cmp"
	"errors"
	"net"
	"reflect"
	"sync"
	"unsafe"

	"github.com/go-rdma/rdma/internal/tap"
)

// Sender sends values of type T to a [Receiver]. It is safe for concurrent use,
// but its fields must not change during a Send.
type Sender[T any] struct {
	// Tree switches the detection of repeats off, which is faster. What is
	// shared then arrives as separate copies, and a cycle ends in [ErrTooLarge].
	Tree bool
	// MaxSize is the most memory, in bytes, that one value may take at the
	// receiver. Zero means [DefaultMaxSize].
	MaxSize int64

	mu      sync.Mutex
	err     error
	plan    *plan
	encoder encoder
	root    *T
}

// NewSender returns a sender that writes to c, and never reads or closes it. It
// has one receiver, and the two last as long as each other.
func NewSender[T any](c net.Conn) *Sender[T] {
	s := &Sender[T]{root: new(T)}
	s.encoder.out = output{conn: c, tap: tap.Of(c)}
	s.encoder.tags = map[unsafe.Pointer]int{}
	if s.plan, s.err = planOf(reflect.TypeFor[T]()); s.err == nil {
		s.encoder.out.preamble, s.err = preamble(graphs, s.encoder.catalog.describe(reflect.TypeFor[T]()))
	}
	return s
}

// Send sends v and all that it refers to. It changes none of that, and nobody else
// may until it returns.
//
// If T cannot travel, no byte is sent. If only v cannot, because of its size or of
// what an interface holds, the receiver sees nothing of it and the stream goes on.
// An error of the connection ends the stream.
func (s *Sender[T]) Send(v T) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err != nil || s.plan == nil {
		return cmp.Or(s.err, errUnmade)
	}
	var zero T
	*s.root = v
	err := s.encoder.send(s.plan, unsafe.Pointer(s.root), s.Tree, limitOf(s.MaxSize))
	*s.root, s.err = zero, s.encoder.out.err
	return err
}

func (e *encoder) send(p *plan, root unsafe.Pointer, tree bool, limit cost) error {
	defer e.forget()
	defer e.out.drop() // the ring, even after a panic
	e.tree, e.limit, e.spent = tree, limit, max(e.spent, memoryPerByte*cost(e.out.sent))
	if err := attempt(func() { e.charge(cost(p.size)) }); err != nil {
		return err
	}
	start, described, defined := e.out.sent, len(e.catalog.numbers), len(e.defined)
	err := attempt(func() {
		if tree {
			e.out.byte(startTree)
		} else {
			e.out.byte(startGraph)
		}
		e.values(p, root, 1, level{})
		e.backlog.drain(e.visit)
		e.finish()
	})
	switch {
	case err == nil, e.out.err != nil:
	case e.out.sent == start:
		e.catalog.forget(described)
		e.defined = e.defined[:defined]
		clear(e.tags)
	default:
		err = errors.Join(err, attempt(func() {
			e.out.mark(withdrawn)
			e.finish()
		}))
	}
	return err
}
