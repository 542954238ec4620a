package rdmanet

import (
	"fmt"

	"github.com/go-rdma/rdma/internal/transport"
)

// Transport is a way for a connection's bytes to travel.
type Transport uint8

// The transports.
const (
	TCP          = Transport(transport.TCP)
	SharedMemory = Transport(transport.SharedMemory)
	RDMA         = Transport(transport.RDMA)
)

// String returns "tcp", "shm" or "rdma".
func (t Transport) String() string { return transport.Kind(t).String() }

// MarshalText returns what String does.
func (t Transport) MarshalText() ([]byte, error) { return []byte(t.String()), nil }

// UnmarshalText reads what String returns, in any letter case.
func (t *Transport) UnmarshalText(text []byte) error {
	kind, ok := transport.Parse(string(text))
	if !ok {
		return fmt.Errorf("%q is not a transport; want shm, rdma or tcp", text)
	}
	*t = Transport(kind)
	return nil
}

func (t Transport) valid() bool { return t < transport.Count }
