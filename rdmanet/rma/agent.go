package rma

// The agent makes the accesses that the peer cannot make itself. It trusts nothing
// that the peer has checked.

// reach returns the n bytes that a frame asks for, and holds their region.
func (e *Endpoint) reach(h *header, needs Rights, n int) (*Region, []byte, error) {
	x, offset := e.exposures[exposureID(h.id)], int64(h.a)
	if x == nil {
		return nil, nil, ErrRevoked
	}
	err := check(x.key.size, x.rights, needs, offset, n)
	if err == nil && needs == Modify {
		x.region.mu.Lock()
		err = x.claimProcessor()
		x.region.mu.Unlock()
	}
	if err != nil {
		return nil, nil, err
	}
	x.region.hold()
	return x.region, x.region.Bytes()[offset:][:n], nil
}

func (e *Endpoint) onGet(h *header) error {
	if h.b > maxPiece {
		return violation("a get is too long")
	}
	region, data, err := e.reach(h, Read, int(h.b))
	e.output.send(frame{header: header{kind: frameReply, detail: statusOf(err)}, payload: data, region: region})
	return nil
}

func (e *Endpoint) onAtomic(h *header) error {
	w := wordOp{op: Op(h.detail), width: h.width, operand: h.b, compare: h.c}
	if !w.valid() {
		return violation("an atomic is of an unknown kind")
	}
	reply := header{kind: frameReply}
	region, word, err := e.reach(h, Modify, int(w.width))
	if reply.detail = statusOf(err); err == nil {
		reply.a = w.run(word)
	}
	e.output.send(frame{header: reply, region: region})
	return nil
}
