package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"net/netip"

	"github.com/go-rdma/rdma/verbs"
)

// serve answers the pings of one client.
func serve(ctx context.Context, group *verbs.Group, local netip.AddrPort, out io.Writer) error {
	listener, err := group.Listen(local)
	if err != nil {
		return err
	}
	var s session
	defer s.close()
	_, err = listener.Accept(ctx, s.config(maxSize, verbs.AccessLocalWrite))
	listener.Close()
	for err == nil {
		err = s.answer(ctx, out)
	}
	if errors.Is(err, verbs.ErrDisconnected) {
		return nil
	}
	return err
}

// answer reads a ping from the client's memory and writes it back.
func (s *session) answer(ctx context.Context, out io.Writer) error {
	source, err := s.receive(ctx)
	if err != nil {
		return err
	}
	if source.size > maxSize {
		return fmt.Errorf("the client offers a ping of %d bytes; the most is %d", source.size, maxSize)
	}
	text := s.data.Bytes()[:source.size]
	if err := s.transfer(ctx, verbs.OpRead, text, source); err != nil {
		return err
	}
	shown, _, _ := bytes.Cut(text, []byte{0})
	fmt.Fprintf(out, "server ping data: %s\n", shown)

	sink, err := s.receive(ctx)
	if err != nil {
		return err
	}
	if sink.size < source.size {
		return fmt.Errorf("the client offers %d bytes for the answer to a ping of %d", sink.size, source.size)
	}
	return s.transfer(ctx, verbs.OpWrite, text, sink)
}

// transfer reads or writes the client's buffer, and tells it to go on.
func (s *session) transfer(ctx context.Context, op verbs.Op, text []byte, remote offer) error {
	err := s.do(ctx, verbs.SendRequest{Op: op, Data: text, Key: s.data.LocalKey(), RemoteAddr: remote.addr, RemoteKey: remote.key})
	if err != nil {
		return err
	}
	return s.send(ctx, offer{})
}
