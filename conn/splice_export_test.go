package conn

import "github.com/go-rdma/rdma/internal/peer"

// Stream lets a test play the engine's part.
func (c *Conn) Stream() peer.Stream { return c.s }
