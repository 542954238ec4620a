package main

import (
	"context"
	"encoding/binary"
	"fmt"

	"github.com/go-rdma/rdma/verbs"
)

// offer names a buffer of the client's. On the wire it is big-endian, and is the
// only message: the server's answers have its size and no meaning.
type offer struct {
	addr verbs.RemoteAddr
	key  verbs.RemoteKey
	size uint32
}

const offerSize = 16

// session is one side of a connection.
type session struct {
	endpoint *verbs.Endpoint
	// control holds the incoming message and then the outgoing one. It is a
	// region of its own, so that the peer cannot reach it.
	control, data *verbs.MemoryRegion
	sends         *verbs.SendList
	receives      *verbs.ReceiveList

	// A message can overtake the completion of the request that it answers.
	arrived bool
	length  uint32
}

// config readies the session for the first message before the peer can send it.
func (s *session) config(size int, access verbs.Access) verbs.EndpointConfig {
	return verbs.EndpointConfig{Prepare: func(e *verbs.Endpoint) (_ []byte, err error) {
		s.endpoint = e
		if s.control, err = e.Allocate(2*offerSize, verbs.AccessLocalWrite); err != nil {
			return nil, err
		}
		if s.data, err = e.Allocate(size, access); err != nil {
			return nil, err
		}
		if s.sends, err = verbs.NewSendList(1); err != nil {
			return nil, err
		}
		if s.receives, err = verbs.NewReceiveList(1); err != nil {
			return nil, err
		}
		s.receives.Set(0, verbs.ReceiveRequest{Data: s.control.Bytes()[:offerSize], Key: s.control.LocalKey()})
		_, err = e.PostReceives(s.receives, 1)
		return nil, err
	}}
}

// close frees what config has made.
func (s *session) close() {
	if s.endpoint != nil {
		s.endpoint.Close()
	}
	if s.control != nil {
		s.control.Close()
	}
	if s.data != nil {
		s.data.Close()
	}
	if s.sends != nil {
		s.sends.Close()
	}
	if s.receives != nil {
		s.receives.Close()
	}
}

// next waits for a completion, and reports whether it is that of a request.
func (s *session) next(ctx context.Context) (bool, error) {
	c, err := s.endpoint.Next(ctx)
	if err != nil || c.Kind() != verbs.CompletedReceive {
		return err == nil, err
	}
	s.arrived, s.length = true, c.Length()
	return false, nil
}

// do posts a request and waits until it is complete.
func (s *session) do(ctx context.Context, r verbs.SendRequest) error {
	r.Flags = verbs.SendSignaled
	s.sends.Set(0, r)
	_, err := s.endpoint.PostSends(s.sends, 1)
	for done := false; !done && err == nil; {
		done, err = s.next(ctx)
	}
	return err
}

func (s *session) send(ctx context.Context, o offer) error {
	message := s.control.Bytes()[offerSize:]
	binary.BigEndian.PutUint64(message, uint64(o.addr))
	binary.BigEndian.PutUint32(message[8:], uint32(o.key))
	binary.BigEndian.PutUint32(message[12:], o.size)
	return s.do(ctx, verbs.SendRequest{Op: verbs.OpSend, Data: message, Key: s.control.LocalKey()})
}

// receive waits for a message, and posts the receive for the next.
func (s *session) receive(ctx context.Context) (offer, error) {
	for !s.arrived {
		if _, err := s.next(ctx); err != nil {
			return offer{}, err
		}
	}
	s.arrived = false
	if s.length != offerSize {
		return offer{}, fmt.Errorf("a message of %d bytes, want %d; is the peer an rping?", s.length, offerSize)
	}
	message := s.control.Bytes()
	o := offer{
		addr: verbs.RemoteAddr(binary.BigEndian.Uint64(message)),
		key:  verbs.RemoteKey(binary.BigEndian.Uint32(message[8:])),
		size: binary.BigEndian.Uint32(message[12:]),
	}
	_, err := s.endpoint.PostReceives(s.receives, 1)
	return o, err
}
