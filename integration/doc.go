// Package integration holds no code, only tests that use rdmanet as its users
// do: the rules that Go's stacks expect of a connection, those stacks themselves
// across processes, peers that do not use rdmanet, and the ways to build it.
//
// Tests named TestRDMA need an RDMA device, and run on Soft-RoCE with
//
//	go run ./internal/testkit/lab/rxe ./integration
package integration
