package integration

import (
	"testing"

	"github.com/go-rdma/rdma/internal/testkit/leak"
	"github.com/go-rdma/rdma/internal/testkit/testnet"
	"github.com/go-rdma/rdma/rdmanet"
)

// TestContract runs nettest between two conns of ours. Here one side could have had
// shared memory, and the other is package net.
func TestNettestWithAPlainPeer(t *testing.T) {
	plain, shm := testnet.Plain(), testnet.SharedMemory(t)
	plainServer, plainClient := shm, shm
	plainServer.Listen, plainClient.Dial = plain.Listen, plain.Dial
	for name, n := range map[string]testnet.Network{"plain server": plainServer, "plain client": plainClient} {
		t.Run(name, func(t *testing.T) {
			leak.Check(t)
			n.Transport = rdmanet.TCP
			passesNettest(t, n)
		})
	}
}
