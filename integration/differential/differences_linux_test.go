package differential

import "github.com/go-rdma/rdma/rdmanet"

// difference is a known way in which rdmanet is not TCP. It applies only to a
// connection that began on shared memory or RDMA. It has one of the two functions.
type difference struct {
	name, reason string
	// blocks reports whether a call may block that on TCP must return.
	blocks func(r *run, c *call) bool
	// returns reports whether a call may return what TCP does not allow.
	returns func(r *run, c *call, got result) bool
}

var differences = []difference{
	{
		name:   "lasting reset",
		reason: "TCP reports a reset once and then gives EOF, which would pass for the end of a whole stream.",
		returns: func(r *run, c *call, got result) bool {
			own, peer := r.pair(c.Side)
			return c.Op.reads() && c.refusal == nil && own.sawReset && got.Kind == kindReset &&
				r.arrived(c.Side) <= got.N && own.got+got.N <= peer.offered()
		},
	},
	{
		name:   "exit after a write that timed out",
		reason: "On RDMA a deadline ends the wait for the acknowledgement, and the bytes then still need their process.",
		returns: func(r *run, c *call, got result) bool {
			_, peer := r.pair(c.Side)
			return r.network.transport == rdmanet.RDMA && c.Op.reads() && got.Kind == kindReset && peer.exited && peer.writeTimedOut
		},
	},
}

func (r *run) known(applies func(difference) bool) string {
	if r.network.transport != rdmanet.TCP {
		for _, d := range differences {
			if applies(d) {
				return d.name
			}
		}
	}
	return ""
}

func (r *run) knownToBlock(c *call) string {
	return r.known(func(d difference) bool { return d.blocks != nil && d.blocks(r, c) })
}

func (r *run) knownToReturn(c *call, got result) string {
	return r.known(func(d difference) bool { return d.returns != nil && d.returns(r, c, got) })
}

// waitsOnlyForRoom reports whether a write must return for no other reason than that
// TCP has room for it.
func (r *run) waitsOnlyForRoom(c *call) bool {
	large := *c
	large.backlog = r.room() + 1
	return !r.mustReturn(&large)
}
