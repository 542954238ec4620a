//go:build linux

package main

import (
	"io"
	"time"

	"github.com/hashicorp/yamux"
)

// destination is the first byte of a stream that a guest opens to the runner.
type destination byte

const (
	toPeer destination = iota + 1
	toCompiler
)

// sessionConfig leaves time limits to the runner: a busy guest can be silent
// for long.
func sessionConfig() *yamux.Config {
	c := yamux.DefaultConfig()
	c.EnableKeepAlive = false
	c.ConnectionWriteTimeout = time.Hour
	c.StreamOpenTimeout = 0
	c.LogOutput = io.Discard
	return c
}

// join copies both ways, and passes the end of each stream on to the other.
func join(a, b io.ReadWriteCloser) {
	forward := func(dst, src io.ReadWriteCloser) {
		_, _ = io.Copy(dst, src)
		_ = dst.Close()
	}
	go forward(a, b)
	forward(b, a)
}
