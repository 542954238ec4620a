package workload

import (
	"io"
	"net"

	"github.com/go-rdma/rdma/bench/internal/load"
	"github.com/go-rdma/rdma/bench/internal/payload"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/internal/settings"
)

// Echo sends a message on each connection and waits for it to come back. The
// server reads all of a message before it answers.
func Echo(size settings.Size, connections uint) Shape {
	return Shape{
		Size: size, Messages: 2,
		serve:    each(func(c net.Conn) error { return echo(c, size) }),
		exercise: func(c net.Conn) error { return newPinger(c, size).Call() },
		connect: func(dial dialFunc) (trial.Client, error) {
			return load.New(connections, func() (load.Caller, error) {
				c, err := dial()
				return newPinger(c, size), err
			})
		},
	}
}

func echo(c net.Conn, size settings.Size) error {
	buf := make([]byte, size)
	for {
		if err := echoOnce(c, buf); err != nil {
			return err
		}
	}
}

func echoOnce(c net.Conn, buf []byte) error {
	if _, err := io.ReadFull(c, buf); err != nil {
		return err
	}
	_, err := c.Write(buf)
	return err
}

type pinger struct {
	conn     net.Conn
	messages *payload.Sequence
	answer   []byte
}

func newPinger(c net.Conn, size settings.Size) *pinger {
	return &pinger{c, payload.New(size), make([]byte, size)}
}

func (p *pinger) Call() error {
	m := p.messages.Next()
	if _, err := p.conn.Write(m); err != nil {
		return err
	}
	if _, err := io.ReadFull(p.conn, p.answer); err != nil {
		return err
	}
	return p.messages.CheckEcho(m, p.answer)
}
