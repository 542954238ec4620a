package workload

import (
	"encoding/binary"
	"io"
	"net"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/values"
)

// Value sends a value, and waits for the sum of its fields to come back.
func Value(codec values.Codec) Shape {
	return Shape{
		serve: each(func(c net.Conn) error {
			receive, err := codec.Receiver(c)
			for answer := make([]byte, 0, 8); err == nil; {
				var sum values.Sum
				if sum, err = receive(); err == nil {
					_, err = c.Write(binary.LittleEndian.AppendUint64(answer, uint64(sum)))
				}
			}
			return err
		}),
		connect: func(dial dialFunc) (trial.Client, error) {
			return load.New(1, func() (load.Caller, error) {
				c, err := dial()
				if err != nil {
					return nil, err
				}
				send, want, err := codec.Sender(c)
				answer := make([]byte, 8)
				return callerFunc(func() error {
					if err := send(); err != nil {
						return err
					}
					_, err := io.ReadFull(c, answer)
					if err == nil && values.Sum(binary.LittleEndian.Uint64(answer)) != want {
						return payload.ErrCorrupt
					}
					return err
				}), err
			})
		},
	}
}
