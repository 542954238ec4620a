package rma

import (
	"bytes"
	"net"
	"sync"
	"sync/atomic"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/rdmanet"
)

// frame is something to send.
type frame struct {
	header
	payload  []byte
	request  *Request  // done once the frame has been written
	region   *Region   // held until then
	exposure *exposure // in which the payload of a reply lies
}

// answers reports whether the peer caused the frame, and so could cause any number.
func (f *frame) answers() bool {
	return f.kind == frameReply || f.kind == frameAcknowledge || f.kind == frameCredit
}

// output writes frames in order, and never makes its caller wait. Two sides that
// waited to write while they should be reading would wait for ever. The
// endpoint's lock guards it.
type output struct {
	endpoint *Endpoint
	queued   queue[frame]
	owed     int // answers among them
	writing  bool
	writer   sync.WaitGroup
	run      func() // drain, bound once
	head     [headerSize]byte

	stopping atomic.Bool // the writer is to leave between two frames

	// The writer owns these.
	batch   []frame
	small   []byte
	parts   [2][]byte
	buffers net.Buffers
	// unwritten is what completes the last frame, after a write that closing has interrupted.
	unwritten []byte
}

const (
	// maxBatch is the most frames that go out with one write.
	maxBatch = 64
	// maxSmall is the longest payload that is copied next to its header.
	maxSmall = 1 << 10
)

func (o *output) send(f frame) {
	f.length = uint32(len(f.payload))
	if rings := o.endpoint.rings; rings != nil && !o.writing && o.endpoint.err == nil {
		if f.encode(&o.head); rings.TryWrite(o.head[:], f.payload) {
			o.retire(&f, nil)
			return
		}
	}
	if f.answers() {
		o.owed++
	}
	if f.kind == framePut {
		// A peer that answers too early would let the program unmap the payload.
		if f.region, _ = regions.find(f.payload); f.region != nil {
			f.region.hold()
		}
	}
	o.queued.push(f)
	if !o.writing && o.endpoint.err == nil {
		o.writing = true
		o.writer.Add(1)
		go o.run()
	}
}

func (o *output) retire(f *frame, err error) {
	if f.region != nil {
		f.region.release()
	}
	if f.request != nil {
		o.endpoint.complete(f.request, err)
	}
}

func (o *output) drain() {
	defer o.writer.Done()
	e := o.endpoint
	e.mu.Lock()
	defer e.mu.Unlock()
	for o.queued.len() > 0 && e.err == nil {
		copies := o.takeBatch()
		e.mu.Unlock()
		err := o.write()
		e.mu.Lock()
		if copies != nil {
			replyCopies.Put(copies)
			e.peerIsActive() // it reads
		}
		if err != nil {
			err = lost(err) // the reader ends the endpoint, once it has read what is left
			if e.err != nil {
				err = e.err
			}
		}
		for i := range o.batch {
			if o.batch[i].answers() {
				o.owed--
			}
			o.retire(&o.batch[i], err)
		}
		clear(o.batch)
		o.batch = o.batch[:0]
	}
	o.writing = false
}

var replyCopies = sync.Pool{New: func() any { return new([maxPiece]byte) }}

// takeBatch moves frames from the queue to the batch. A write can block for any
// time, so it gets a copy of exposed bytes, in the buffer that is returned.
func (o *output) takeBatch() (copies *[maxPiece]byte) {
	for used := 0; len(o.batch) < maxBatch && o.queued.len() > 0; {
		switch f := &o.queued.all()[0]; {
		case f.exposure == nil:
		case f.exposure.revoked.Load():
			f.detail, f.payload, f.length = statusOf(ErrRevoked), nil, 0
		case used+len(f.payload) > maxPiece:
			return copies
		default:
			if copies == nil {
				copies, _ = replyCopies.Get().(*[maxPiece]byte)
			}
			f.payload = copies[used:][:link.Copy(copies[used:], f.payload)]
			used += len(f.payload)
		}
		o.batch = append(o.batch, o.queued.pop())
	}
	return copies
}

func (o *output) write() error {
	var head [headerSize]byte
	o.small = o.small[:0]
	for i := range o.batch {
		f := &o.batch[i]
		f.encode(&head)
		o.small = append(o.small, head[:]...)
		large := f.payload
		if len(large) <= maxSmall {
			o.small, large = append(o.small, large...), nil
		}
		if large != nil || i == len(o.batch)-1 {
			o.parts = [2][]byte{o.small, large}
			o.buffers, o.small = o.parts[:min(2, 1+len(large))], o.small[:0]
			if _, err := rdmanet.WriteBuffers(o.endpoint.conn, &o.buffers); err != nil {
				if o.stopping.Load() {
					o.unwritten = bytes.Join(o.buffers, nil)
				}
				return err
			}
			if i < len(o.batch)-1 && o.stopping.Load() {
				return ErrClosed
			}
		}
	}
	return nil
}

// abandon fails what is queued, once the writer has left.
func (o *output) abandon(err error) {
	for o.queued.len() > 0 {
		f := o.queued.pop()
		o.retire(&f, err)
	}
}
