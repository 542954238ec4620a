package main

import (
	"context"
	"io"
	"net"

	"github.com/hashicorp/yamux"

	"github.com/go-rdma/rdma/rdmanet"
)

func serveYamux(l net.Listener) error {
	for {
		c, err := l.Accept()
		if err != nil {
			return err
		}
		session, err := yamux.Server(c, nil)
		if err != nil {
			return err
		}
		go echoStreams(session)
	}
}

func echoStreams(session *yamux.Session) {
	defer session.Close()
	for {
		stream, err := session.Accept()
		if err != nil {
			return // The client has left.
		}
		go func() {
			defer stream.Close()
			_, _ = io.Copy(stream, stream)
		}()
	}
}

type yamuxClient struct {
	*yamux.Session
	stream  net.Conn
	message [64]byte
}

func connectYamux(address string) (client, error) {
	c, err := rdmanet.Dial("tcp", address)
	if err != nil {
		return nil, err
	}
	session, err := yamux.Client(c, nil)
	if err != nil {
		_ = c.Close()
		return nil, err
	}
	stream, err := session.Open()
	if err != nil {
		_ = session.Close()
		return nil, err
	}
	return &yamuxClient{Session: session, stream: stream}, nil
}

func (c *yamuxClient) call(ctx context.Context) error {
	deadline, _ := ctx.Deadline()
	if err := c.stream.SetDeadline(deadline); err != nil {
		return err
	}
	if _, err := c.stream.Write(c.message[:]); err != nil {
		return err
	}
	_, err := io.ReadFull(c.stream, c.message[:])
	return err
}

// inspect asks about the stream: Inspect finds the connection under any wrapper.
func (c *yamuxClient) inspect() rdmanet.Info { return rdmanet.Inspect(c.stream) }
