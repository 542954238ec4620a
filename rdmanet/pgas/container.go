package pgas

import (
	"context"
	"fmt"

	"github.com/go-rdma/rdma/rdmanet/pgas/internal/message"
)

// ID is the handle by which any rank opens a container. It is never zero and never
// used again, and can be the value of a [Word].
type ID uint64

// home returns the rank that has made the ID, and knows what it is.
func (id ID) home() Rank { return Addr(id).Rank() }

// container is what all kinds have in common.
type container struct {
	group *Group
	id    ID
}

// ID returns the handle by which other ranks open the container.
func (c *container) ID() ID { return c.id }

func (c *container) callOn(ctx context.Context, rank Rank, q message.Request) (message.Reply, error) {
	q.ID = uint64(c.id)
	return c.group.call(ctx, rank, &q)
}

func (c *container) call(ctx context.Context, q message.Request) (message.Reply, error) {
	return c.callOn(ctx, c.id.home(), q)
}

// create leaves a descriptor at the home: the signature, and details for open.
func (c *container) create(ctx context.Context, home Rank, shape message.Shape, parameter uint64, signature string, details []byte) error {
	reply, err := c.callOn(ctx, home, message.Request{
		Op: message.Create, A: uint64(shape), B: parameter, Value: append(message.AppendItem(nil, []byte(signature)), details...),
	})
	c.id = ID(reply.A)
	return err
}

func (c *container) open(ctx context.Context, signature string) (details []byte, err error) {
	reply, err := c.call(ctx, message.Request{Op: message.Describe})
	if err != nil {
		return nil, err
	}
	theirs, details, _ := message.CutItem(reply.Data)
	if string(theirs) != signature {
		return nil, fmt.Errorf("%w: %#x is a %.500q, not a %q", ErrType, uint64(c.id), theirs, signature)
	}
	return details, nil
}

// found is for a reply that has a value unless its status is Absent.
func found[T any](c *codec[T], reply message.Reply, err error) (v T, ok bool, _ error) {
	if err != nil || reply.Status == message.Absent {
		return v, false, err
	}
	return c.decode(reply.Data), true, nil
}

// items calls each for the items of a reply until it returns false, which items then does.
func items(b []byte, each func(item []byte) bool) bool {
	for item, rest, ok := message.CutItem(b); ok; item, rest, ok = message.CutItem(rest) {
		if !each(item) {
			return false
		}
	}
	return true
}

// pairs is items for keys and values.
func pairs(b []byte, each func(key, value []byte) bool) bool {
	var key []byte
	second := true
	return items(b, func(item []byte) bool {
		if second = !second; second {
			return each(key, item)
		}
		key = item
		return true
	})
}
