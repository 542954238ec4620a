// Package rdmanet gives a Go service RDMA between hosts and shared memory on one
// host, through the net.Conn and net.Listener that it already uses:
//
//	l, err := rdmanet.Listen("tcp", ":8080")       // was net.Listen
//	c, err := rdmanet.Dial("tcp", "10.0.0.7:8080") // was net.Dial
//
// Either side can change first. With a peer that uses package net, or where
// there is no faster path, a connection is plain TCP on which no byte is added.
// [Inspect] tells which transport a connection got, and why it got no better. If
// the RDMA path fails, its connections go on over TCP without losing a byte, and
// return once it works again.
//
// The networks "tcp", "tcp4" and "tcp6" are accelerated. Any other goes to package
// net untouched. [Config] lists the settings and their RDMANET_* variables.
//
// A program built with CGO_ENABLED=0 stays static and has no RDMA, unless it is
// also built with -tags rdmanet_dlopen.
package rdmanet
