package workload

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"net"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

// keyTag marks the message with the server's key. A caller's tag is its number.
const keyTag = ^rma.Tag(0)

// slot is one caller's part of the server's region, which starts as message zero.
type slot struct {
	endpoint *rma.Endpoint
	number   rma.Tag
	at       rma.Addr
	local    []byte // in a region of the caller's
	messages *payload.Sequence
	request  rma.Request
}

func (s *slot) wait(err error) error {
	if err != nil {
		return err
	}
	return s.request.Wait(context.Background())
}

// onSlots runs callers on one endpoint.
func onSlots(size settings.Size, callers, messages uint, newCaller func(*slot) load.Caller) Shape {
	stride := max(int(size), 128) // apart in the caches
	return Shape{
		Size: size, Messages: messages,
		serve: each(func(c net.Conn) error { return ownSlots(c, size, stride, callers, messages == 2) }),
		connect: func(dial dialFunc) (trial.Client, error) {
			e, key, err := dialSlots(dial)
			if err != nil {
				return nil, err
			}
			next := 0
			return load.New(callers, func() (load.Caller, error) {
				local, err := rma.Allocate(int(size))
				if err != nil {
					return nil, err
				}
				s := &slot{endpoint: e, number: rma.Tag(next), at: key.At(int64(next * stride)), local: local.Bytes(), messages: payload.New(size)}
				next++
				return newCaller(s), nil
			})
		},
	}
}

func ownSlots(c net.Conn, size settings.Size, stride int, callers uint, echoes bool) error {
	ctx := context.Background()
	e, err := rma.NewEndpoint(ctx, c, nil)
	if err != nil {
		return err
	}
	region, err := rma.Allocate(stride * int(callers))
	if err != nil {
		return err
	}
	for i := range int(callers) {
		copy(region.Bytes()[i*stride:], payload.New(size).Next())
		if echoes {
			go echoTagged(&slot{endpoint: e, number: rma.Tag(i), local: make([]byte, size)})
		}
	}
	key, err := e.Expose(ctx, region, rma.Read|rma.Write|rma.Modify|rma.OffloadAtomics)
	if err != nil {
		return err
	}
	b, _ := key.MarshalBinary()
	if err = e.Send(keyTag, b, nil); err == nil {
		<-e.Done()
	}
	return err
}

func dialSlots(dial dialFunc) (e *rma.Endpoint, key rma.Key, err error) {
	c, err := dial()
	if err == nil {
		e, err = rma.NewEndpoint(context.Background(), c, nil)
	}
	if err != nil {
		return nil, key, err
	}
	s := slot{local: make([]byte, rma.KeySize)}
	if err = errors.Join(s.wait(e.Receive(keyTag, rma.ExactTag, s.local, &s.request)), key.UnmarshalBinary(s.local)); err != nil {
		return nil, key, err
	}
	if t := e.Info().Transport; t != rdmanet.TCP && !e.Direct(key) {
		return nil, key, fmt.Errorf("the region cannot be reached directly on %v; raise the memlock limit", t)
	}
	return e, key, nil
}

// RMAPut puts a message and waits until it is in the server's memory.
func RMAPut(size settings.Size, callers uint) Shape {
	return onSlots(size, callers, 1, func(s *slot) load.Caller {
		return callerFunc(func() error { return s.wait(s.endpoint.Put(s.at, s.messages.Next(), &s.request)) })
	})
}

// RMAPutStream puts without waiting, and flushes after each putWindow. The clock
// runs until a last message has been put and read back.
func RMAPutStream(size settings.Size) Shape {
	return onSlots(size, 1, 1, func(s *slot) load.Caller {
		copy(s.local, s.messages.Next())
		return &putter{slot: s}
	})
}

const putWindow = 32

type putter struct {
	*slot
	count uint
}

func (p *putter) Call() error {
	err := p.endpoint.Put(p.at, p.local, nil)
	if p.count++; err == nil && p.count%putWindow == 0 {
		err = p.endpoint.Flush(context.Background())
	}
	return err
}

func (p *putter) Confirm() error {
	if err := p.endpoint.Flush(context.Background()); err != nil {
		return err
	}
	want := p.messages.Next()
	err := errors.Join(p.wait(p.endpoint.Put(p.at, want, &p.request)), p.wait(p.endpoint.Get(p.local, p.at, &p.request)))
	if err == nil && !bytes.Equal(want, p.local) {
		return payload.ErrCorrupt
	}
	return err
}

// RMAGet gets a message and waits for it.
func RMAGet(size settings.Size, callers uint) Shape {
	return onSlots(size, callers, 1, func(s *slot) load.Caller {
		want, probe := s.messages.Next(), 0
		return callerFunc(func() error {
			probe = (probe + 61) & (len(want) - 1)
			s.local[probe] = ^want[probe]
			err := s.wait(s.endpoint.Get(s.local, s.at, &s.request))
			if err == nil && s.local[probe] != want[probe] {
				return payload.ErrCorrupt
			}
			return err
		})
	})
}

// RMATagged sends a tagged message and waits for it to come back.
func RMATagged(size settings.Size, callers uint) Shape {
	return onSlots(size, callers, 2, func(s *slot) load.Caller {
		var sent rma.Request
		return callerFunc(func() error {
			m := s.messages.Next()
			if err := s.endpoint.Send(s.number, m, &sent); err != nil {
				return err
			}
			if err := s.wait(s.endpoint.Receive(s.number, rma.ExactTag, s.local, &s.request)); err != nil {
				return err
			}
			if err := sent.Wait(context.Background()); err != nil {
				return err
			}
			return s.messages.CheckEcho(m, s.local)
		})
	})
}

func echoTagged(s *slot) {
	for s.wait(s.endpoint.Receive(s.number, rma.ExactTag, s.local, &s.request)) == nil {
		if s.wait(s.endpoint.Send(s.number, s.local, &s.request)) != nil {
			return
		}
	}
}

// RMAAtomic changes a 64-bit word of each caller's own, and checks the old value.
func RMAAtomic(op rma.Op, callers uint) Shape {
	return onSlots(8, callers, 1, func(s *slot) load.Caller {
		word := rma.AtomicAt[uint64](s.endpoint, s.at)
		model, err := word.Load(context.Background())
		operand := uint64(1)
		return callerFunc(func() error {
			if operand *= 0x9e3779b97f4a7c15; err == nil {
				err = s.wait(word.Start(op, operand, model, &s.request))
			}
			if err == nil && word.Old(&s.request) != model {
				return payload.ErrCorrupt
			}
			model = [...]uint64{
				rma.Add: model + operand, rma.Swap: operand, rma.CompareAndSwap: operand,
				rma.And: model & operand, rma.Or: model | operand, rma.Xor: model ^ operand,
			}[op]
			return err
		})
	})
}

type callerFunc func() error

func (f callerFunc) Call() error { return f() }
