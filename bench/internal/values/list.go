package values

import (
	"math/rand/v2"
	"net"

	flatbuffers "github.com/google/flatbuffers/go"

	"github.com/go-rdma/rdma/bench/internal/schema"
	"github.com/go-rdma/rdma/rdmanet/object"
)

// Link is a node of a list.
type Link struct {
	ID     int64
	Weight float32
	Next   *Link
}

func links(n int) []Link {
	return many(n, func(r *rand.Rand) Link { return Link{ID: r.Int64N(1 << 20), Weight: r.Float32()} })
}

// List is a linked list.
//
//go:noinline
func List(n int) (Value[*Link], Value[*schema.Link]) {
	return Value[*Link]{
			func() (head *Link) {
				for _, l := range links(n) {
					head = &Link{l.ID, l.Weight, head}
				}
				return head
			},
			func(l *Link) (s Sum) {
				for ; l != nil; l = l.Next {
					s += sumPoint(l.ID, l.Weight, 0)
				}
				return s
			},
		}, Value[*schema.Link]{
			func() (head *schema.Link) {
				for _, l := range links(n) {
					head = &schema.Link{Id: l.ID, Weight: l.Weight, Next: head}
				}
				return head
			},
			func(l *schema.Link) (s Sum) {
				for ; l != nil; l = l.Next {
					s += sumPoint(l.Id, l.Weight, 0)
				}
				return s
			},
		}
}

// FlatList is the list as FlatBuffers, built once.
//
//go:noinline
func FlatList(n int) Codec {
	build := func() []byte {
		b := flatbuffers.NewBuilder(0)
		var head flatbuffers.UOffsetT
		for _, l := range links(n) {
			schema.FlatLinkStart(b)
			schema.FlatLinkAddId(b, l.ID)
			schema.FlatLinkAddWeight(b, l.Weight)
			schema.FlatLinkAddNext(b, head)
			head = schema.FlatLinkEnd(b)
		}
		b.Finish(head)
		return b.FinishedBytes()
	}
	sum := func(b []byte) (s Sum) {
		for l := schema.GetRootAsFlatLink(b, 0); l != nil; l = l.Next(l) {
			s += sumPoint(l.Id(), l.Weight(), 0)
		}
		return s
	}
	return Value[[]byte]{build, sum}.codec(func(c net.Conn) func([]byte) error {
		var frame []byte
		return func(b []byte) error {
			if frame == nil {
				frame = withPrefix(append(make([]byte, prefixSize), b...))
			}
			_, err := c.Write(frame)
			return err
		}
	}, frames)
}

type arenaLink struct {
	ID     int64
	Weight float32
	Next   object.Ref[arenaLink]
}

// ArenaListSize is the length of the block that ArenaList sends.
func ArenaListSize(n int) int { return 16 + n*(8+16) }

func arenaFor(n int) (*object.Arena, *object.View[arenaLink], error) {
	a, err := object.NewArena(ArenaListSize(n))
	if err != nil {
		return nil, nil, err
	}
	view, err := object.ViewOf[arenaLink](a)
	return a, view, err
}

// ArenaList is the list in an arena, built once.
//
//go:noinline
func ArenaList(n int) Codec {
	sum := func(view *object.View[arenaLink], ref object.Ref[arenaLink], err error) (s Sum, _ error) {
		for err == nil && !ref.IsNil() {
			var l *arenaLink
			if l, err = view.At(ref); err == nil {
				s, ref = s+sumPoint(l.ID, l.Weight, 0), l.Next
			}
		}
		return s, err
	}
	return Codec{
		Sender: func(c net.Conn) (func() error, Sum, error) {
			a, view, err := arenaFor(n)
			if err != nil {
				return nil, 0, err
			}
			var head object.Ref[arenaLink]
			for _, l := range links(n) {
				ref, node, err := view.New()
				if err != nil {
					return nil, 0, err
				}
				*node, head = arenaLink{l.ID, l.Weight, head}, ref
			}
			s := object.NewArenaSender[arenaLink](c)
			want, err := sum(view, head, nil)
			return func() error { return s.Send(a, head) }, want, err
		},
		Receiver: func(c net.Conn) (func() (Sum, error), error) {
			a, view, err := arenaFor(n)
			r := object.NewArenaReceiver[arenaLink](c)
			return func() (Sum, error) {
				head, err := r.Receive(a)
				return sum(view, head, err)
			}, err
		},
	}
}
