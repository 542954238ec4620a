package differential

import "github.com/go-rdma/rdma/rdmanet"

// difference is a known way in which rdmanet is not TCP. It applies only to a
// connection that began on shared memory or RDMA. It has one of the three functions.
type difference struct {
	name, reason string
	// blocks reports whether a call may block that on TCP must return.
	blocks func(r *run, c *call) bool
	// returns reports whether a call may return what TCP does not allow.
	returns func(r *run, c *call, got result) bool
	// unlike reports whether a result may differ from the one on kernel TCP.
	unlike func(got, want record) bool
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

	// The entries from here on are faults of the present core.

	{
		name:   "first write after Close fails",
		reason: "The peer's Close is known at once, where TCP learns of it only by writing.",
		returns: func(r *run, c *call, got result) bool {
			_, peer := r.pair(c.Side)
			return c.Op.writes() && c.refusal == nil && peer.closed && got.N == 0 && got.Kind == kindPipe
		},
	},
	{
		name:   "shallow buffer",
		reason: "A write waits once the ring is full, and credit comes back in batches.",
		blocks: func(r *run, c *call) bool {
			return c.Op.writes() && c.backlog > r.ring/2 && r.waitsOnlyForRoom(c)
		},
	},
	{
		name:   "a move waits for a stopped peer",
		reason: "Both processes take part in a move, and no byte travels until it is done.",
		blocks: func(r *run, c *call) bool {
			own, peer := r.pair(c.Side)
			return peer.stopped && (own.everDrained || peer.everDrained) && c.Op.writes() && r.waitsOnlyForRoom(c)
		},
	},
	{
		name:   "CloseRead overtakes a write",
		reason: "On RDMA and in a move, Write returns before its bytes have arrived, so a read that does not wait misses them.",
		returns: func(r *run, c *call, got result) bool {
			own, peer := r.pair(c.Side)
			return (r.network.transport == rdmanet.RDMA || own.everDrained || peer.everDrained) &&
				c.Op.reads() && c.refusal == nil && own.readShut && got.Kind == kindEOF && got.N < r.arrived(c.Side)
		},
	},
	{
		name:   "a reset overtakes a write",
		reason: "On RDMA and in a move, Write returns before its bytes have arrived, so linger 0 discards them.",
		returns: func(r *run, c *call, got result) bool {
			own, peer := r.pair(c.Side)
			return (r.network.transport == rdmanet.RDMA || own.everDrained || peer.everDrained) &&
				c.Op.reads() && c.refusal == nil && peer.closed && peer.lingerZero && got.Kind == kindReset && got.N < r.arrived(c.Side)
		},
	},
	{
		name:   "empty WriteBuffers fails",
		reason: "It looks at the stream's state, where writev of nothing makes no system call.",
		unlike: func(got, want record) bool {
			return got.Op == opWriteBuffers && got.Arg == 0 && got.result.Kind == kindPipe && want.result.Kind == kindOK
		},
	},
	{
		name:   "exit on RDMA",
		reason: "An exit without Close may lose the last bytes, and always ends in ECONNRESET.",
		returns: func(r *run, c *call, got result) bool {
			_, peer := r.pair(c.Side)
			return r.network.transport == rdmanet.RDMA && peer.exited && c.Op.reads() && c.refusal == nil && got.Kind == kindReset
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

func (r *run) knownUnlike(got, want record) string {
	return r.known(func(d difference) bool { return d.unlike != nil && d.unlike(got, want) })
}

// waitsOnlyForRoom reports whether a write must return for no other reason than that
// TCP has room for it.
func (r *run) waitsOnlyForRoom(c *call) bool {
	large := *c
	large.backlog = r.room() + 1
	return !r.mustReturn(&large)
}
