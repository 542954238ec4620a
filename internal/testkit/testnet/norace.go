//go:build !race

package testnet

// Race says that the race detector is on, which allocates and slows things down.
const Race = false
