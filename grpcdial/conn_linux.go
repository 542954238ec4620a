package grpcdial

import (
	"net"

	"google.golang.org/grpc/mem"

	"github.com/go-rdma/rdma/conn"
)

// readyConn is a connection of rdmanet, with all its methods, for which gRPC keeps no read
// buffer while it is idle. gRPC does that unasked only for package net's own types.
type readyConn struct {
	*conn.Conn
	reader *conn.ReadyReader
}

// ReadOnReady implements gRPC's readyreader.Reader.
func (c *readyConn) ReadOnReady(size int, pool mem.BufferPool) (*[]byte, int, error) {
	return c.reader.Read(size, pool)
}

// dialed returns what gRPC is given for c. It knows package net's connections by their
// types, so only rdmanet's are wrapped.
func dialed(c net.Conn) net.Conn {
	if ours, ok := c.(*conn.Conn); ok {
		return &readyConn{ours, conn.NewReadyReader(ours)}
	}
	return c
}

// accepted is [dialed] for a server.
func accepted(c net.Conn) net.Conn {
	if ours, ok := c.(*conn.Conn); ok {
		setDefaultUserTimeout(ours)
	}
	return dialed(c)
}
