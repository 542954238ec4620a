package workload

import (
	"net"

	"github.com/hashicorp/yamux"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// YamuxEcho is Echo on one yamux stream.
func YamuxEcho(size settings.Size) Shape {
	return Shape{
		Size: size, Messages: 2,
		serve: each(func(c net.Conn) error {
			session, err := yamux.Server(c, nil)
			if err != nil {
				return err
			}
			stream, err := session.Accept()
			if err != nil {
				return err
			}
			return echo(stream, size)
		}),
		connect: func(dial dialFunc) (trial.Client, error) {
			c, err := dial()
			if err != nil {
				return nil, err
			}
			session, err := yamux.Client(c, nil)
			if err != nil {
				return nil, err
			}
			return load.New(1, func() (load.Caller, error) {
				stream, err := session.Open()
				return newPinger(stream, size), err
			})
		},
	}
}
