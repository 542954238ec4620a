// Package transport names the three ways that a connection's bytes can travel.
package transport

import "strings"

// Kind is one way for bytes to travel. The zero value is TCP.
type Kind uint8

// The transports. Package rdmanet exports these values, so they never change.
const (
	TCP Kind = iota
	SharedMemory
	RDMA

	// Count is the number of transports, for arrays indexed by Kind.
	Count = 3
)

// String returns "tcp", "shm" or "rdma".
func (k Kind) String() string {
	switch k {
	case TCP:
		return "tcp"
	case SharedMemory:
		return "shm"
	case RDMA:
		return "rdma"
	}
	return "unknown"
}

// Parse reads what String returns, in any letter case.
func Parse(name string) (Kind, bool) {
	for k := range Kind(Count) {
		if strings.EqualFold(strings.TrimSpace(name), k.String()) {
			return k, true
		}
	}
	return TCP, false
}

// Set is a set of transports.
type Set uint8

// All holds every transport.
const All Set = 1<<Count - 1

// SetOf returns the set that holds the given transports.
func SetOf(kinds ...Kind) Set {
	var s Set
	for _, k := range kinds {
		s |= 1 << k
	}
	return s
}

// Has reports whether k is in the set.
func (s Set) Has(k Kind) bool { return s&(1<<k) != 0 }
