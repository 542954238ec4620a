package differential

import "github.com/go-rdma/rdma/rdmanet"

// difference is a known way in which rdmanet is not TCP. It applies only to a
// connection that can be on shared memory or RDMA.
type difference struct {
	name, reason string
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
		name:   "exit or abort after a write that timed out",
		reason: "On RDMA a deadline ends the wait for the acknowledgement, and the bytes then still need their process.",
		returns: func(r *run, c *call, got result) bool {
			_, peer := r.pair(c.Side)
			left := peer.exited || peer.closed && peer.lingerZero
			return r.network.transport == rdmanet.RDMA && c.Op.reads() && got.Kind == kindReset && left && peer.writeTimedOut
		},
	},
	{
		name:   "interrupted write to a closed peer",
		reason: "Its record draws the reset that its bytes would on TCP, although it may then count none of them.",
		returns: func(r *run, c *call, got result) bool {
			own, peer := r.pair(c.Side)
			return c.Op.reads() && got.Kind == kindReset && own.got+got.N <= peer.offered() &&
				(own.shut() && peer.interrupted || peer.shut() && own.interrupted)
		},
	},
}

func (r *run) knownToReturn(c *call, got result) string {
	if r.network.transport != rdmanet.TCP {
		for _, d := range differences {
			if d.returns(r, c, got) {
				return d.name
			}
		}
	}
	return ""
}
