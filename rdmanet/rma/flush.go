package rma

import (
	"cmp"
	"context"
	"slices"
)

// flushes counts the operations that Flush waits for.
type flushes struct {
	issued      uint64
	outstanding int
	waiting     []flush
	err         error // the first that no request has reported
}

type flush struct {
	request *Request
	through uint64 // the last sequence number that it waits for
}

func (e *Endpoint) track(r *Request) {
	f := &e.flushes
	f.issued++
	f.outstanding++
	r.sequence = f.issued
}

func (e *Endpoint) untrack(r *Request, err error) {
	f := &e.flushes
	f.outstanding--
	if r.detached {
		f.err = cmp.Or(f.err, err)
	}
	f.waiting = slices.DeleteFunc(f.waiting, func(w flush) bool {
		if r.sequence <= w.through {
			w.request.left--
		}
		done := w.request.left == 0
		if done {
			e.complete(w.request, nil)
		}
		return done
	})
}

// Flush waits for every Put, Get and atomic that was started before it, and for
// every message that was sent with a nil request. It returns the first error, if
// no Flush has yet, of an operation that had a nil request. Failing that, it
// returns [Endpoint.Err], so it never succeeds on an endpoint that has ended.
func (e *Endpoint) Flush(ctx context.Context) error {
	f := &e.flushes
	e.mu.Lock()
	if f.outstanding > 0 {
		r := e.begin(spareRequest(), nil)
		r.left = f.outstanding
		f.waiting = append(f.waiting, flush{request: r, through: f.issued})
		e.mu.Unlock()
		if _, err := e.await(ctx, r); err != nil {
			return err
		}
		e.mu.Lock()
	}
	defer e.mu.Unlock()
	err := cmp.Or(f.err, e.err)
	f.err = nil
	return err
}
