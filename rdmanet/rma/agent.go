package rma

// The agent makes the accesses that the peer cannot make itself. It trusts nothing
// that the peer has checked. It never lends a region to a call that can block, and
// looks at the key again for each part of an access, so a key can be ended at any
// moment.

// reach returns the exposure that a frame asks for, and its n bytes. They can be
// used for as long as the exposure is not revoked.
func (e *Endpoint) reach(h *header, needs Rights, n int) (*exposure, []byte, error) {
	x, offset := e.exposures[exposureID(h.id)], int64(h.a)
	if x == nil || x.revoked.Load() {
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
	return x, x.region.Bytes()[offset:][:n], nil
}

func (e *Endpoint) onGet(h *header) error {
	if h.b > maxPiece {
		return violation("a get is too long")
	}
	x, data, err := e.reach(h, Read, int(h.b))
	e.output.send(frame{header: header{kind: frameReply, detail: statusOf(err)}, payload: data, exposure: x})
	return nil
}

func (e *Endpoint) onAtomic(h *header) error {
	w := wordOp{op: Op(h.detail), width: h.width, operand: h.b, compare: h.c}
	if !w.valid() {
		return violation("an atomic is of an unknown kind")
	}
	reply := header{kind: frameReply}
	_, word, err := e.reach(h, Modify, int(w.width))
	if reply.detail = statusOf(err); err == nil {
		reply.a = w.run(word)
	}
	e.output.send(frame{header: reply})
	return nil
}
