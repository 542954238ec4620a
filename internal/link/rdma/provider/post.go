package provider

import (
	"errors"
	"fmt"

	"github.com/go-rdma/rdma/internal/link/rc"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/verbs"
)

// usualBatch is the room for sends that a queue pair starts with.
const usualBatch = 8

var ops = [...]verbs.Op{
	rc.OpSend:           verbs.OpSend,
	rc.OpWrite:          verbs.OpWrite,
	rc.OpWriteImmediate: verbs.OpWriteImmediate,
	rc.OpRead:           verbs.OpRead,
	rc.OpFetchAdd:       verbs.OpFetchAdd,
	rc.OpCompareSwap:    verbs.OpCompareSwap,
}

func (qp *queuePair) PostSends(sends []rc.Send) error {
	if len(sends) > qp.sends.Len() {
		longer, err := verbs.NewSendList(max(len(sends), 2*qp.sends.Len()))
		if err != nil {
			return reason.Wrap(reason.PathFailed, "sending", err)
		}
		_ = qp.sends.Close()
		qp.sends = longer
	}
	for i := range sends {
		s := &sends[i]
		var flags verbs.SendFlags
		if s.Signal {
			flags |= verbs.SendSignaled
		}
		if s.Inline {
			flags |= verbs.SendInline
		}
		qp.sends.Set(i, verbs.SendRequest{
			ID: qp.requestID(s.ID), Op: ops[s.Op], Flags: flags,
			Data: s.Data, Key: verbs.LocalKey(s.Key),
			RemoteAddr: verbs.RemoteAddr(s.Remote), RemoteKey: verbs.RemoteKey(s.RemoteKey),
			Immediate: s.Immediate, Operand: s.Operand, Compare: s.Compare,
		})
	}
	return qp.posted(qp.native.PostSends(qp.sends, len(sends)))
}

func (qp *queuePair) PostReceives(count int, mem []byte, key rc.LocalKey) error {
	if count > qp.receives.Len() {
		return reason.New(reason.PathFailed, fmt.Sprintf("%d receives do not fit a queue of %d", count, qp.receives.Len()))
	}
	size := len(mem) / max(count, 1)
	for i := range count {
		qp.receives.Set(i, verbs.ReceiveRequest{
			ID: qp.requestID(0), Data: mem[i*size : (i+1)*size], Key: verbs.LocalKey(key),
		})
	}
	return qp.posted(qp.native.PostReceives(qp.receives, count))
}

func (qp *queuePair) posted(n int, err error) error {
	qp.slot.Posted(n)
	if err == nil {
		return nil
	}
	code := reason.PathFailed
	if errors.Is(err, verbs.ErrCredentials) { // Soft-RoCE asks the kernel for each send
		code = reason.Permission
	}
	return reason.Wrap(code, "posting to "+qp.deviceName, err)
}
