// Package verbsload has the clients and servers that run on package verbs.
//
// Every caller has a connection of its own. Nothing is closed, since a trial's
// processes end with it.
package verbsload

import (
	"encoding/binary"
	"errors"
	"net/netip"

	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/verbs"
)

// window is how many writes a stream has in flight, which is ib_write_bw's default.
const window = 128

var capacity = verbs.Capacity{Sends: window, Receives: 2}

// Way is a way to make connections and to wait for their completions.
type Way struct {
	name trial.ContenderName
	open func() (connector, error)
}

// connector makes connections. It calls prepare before the peer can send.
type connector interface {
	listen(local netip.AddrPort) (bound netip.AddrPort, accept func(prepare) ([]byte, error), err error)
	dial(remote netip.AddrPort, p prepare) (peerData []byte, err error)
}

// prepare returns the private data for the peer.
type prepare func(queues, *verbs.Context, *verbs.ProtectionDomain) ([]byte, error)

// queues is a queue pair with its completions.
type queues interface {
	PostSends(l *verbs.SendList, n int) (int, error)
	PostReceives(l *verbs.ReceiveList, n int) (int, error)
	// next waits for a successful completion.
	next() (verbs.CompletionKind, error)
}

// link is one end of a connection, with a buffer for each direction.
type link struct {
	queues
	in, out  []byte
	key      verbs.LocalKey
	sends    *verbs.SendList
	receives *verbs.ReceiveList
	// The peer's in, which its out follows.
	peerAddr verbs.RemoteAddr
	peerKey  verbs.RemoteKey
}

const (
	peerDataSize = 12
	allAccess    = verbs.AccessLocalWrite | verbs.AccessRemoteWrite | verbs.AccessRemoteRead | verbs.AccessRemoteAtomic
)

// newLink makes a connection with connect. Its out starts as a copy of contents.
func newLink(contents []byte, connect func(prepare) ([]byte, error)) (*link, error) {
	l, size := new(link), len(contents)
	peerData, err := connect(func(q queues, d *verbs.Context, domain *verbs.ProtectionDomain) ([]byte, error) {
		device.Store(d)
		region, err := domain.Allocate(2*size, allAccess)
		if err != nil {
			return nil, err
		}
		l.queues, l.in, l.out, l.key = q, region.Bytes()[:size], region.Bytes()[size:], region.LocalKey()
		copy(l.out, contents)
		if l.sends, err = verbs.NewSendList(1); err != nil {
			return nil, err
		}
		if l.receives, err = verbs.NewReceiveList(capacity.Receives); err != nil {
			return nil, err
		}
		for i := range capacity.Receives {
			l.receives.Set(i, verbs.ReceiveRequest{Data: l.in, Key: l.key})
		}
		_, err = q.PostReceives(l.receives, capacity.Receives)
		data := binary.BigEndian.AppendUint64(nil, uint64(region.RemoteAddr()))
		return binary.BigEndian.AppendUint32(data, uint32(region.RemoteKey())), err
	})
	if err != nil {
		return nil, err
	}
	if len(peerData) < peerDataSize {
		return nil, errors.New("the peer named no memory: run the same version of bench on both hosts")
	}
	l.peerAddr, l.peerKey = verbs.RemoteAddr(binary.BigEndian.Uint64(peerData)), verbs.RemoteKey(binary.BigEndian.Uint32(peerData[8:]))
	return l, nil
}

// request returns a request between data and the peer's in.
func (l *link) request(op verbs.Op, data []byte) verbs.SendRequest {
	return verbs.SendRequest{Op: op, Flags: verbs.SendSignaled, Data: data, Key: l.key, RemoteAddr: l.peerAddr, RemoteKey: l.peerKey}
}

// post posts the prepared request.
func (l *link) post() error {
	_, err := l.PostSends(l.sends, 1)
	return err
}

// repost replaces a receive that has been used.
func (l *link) repost() error {
	_, err := l.PostReceives(l.receives, 1)
	return err
}

// await waits for n completions.
func (l *link) await(n int) (err error) {
	for ; n > 0 && err == nil; n-- {
		_, err = l.next()
	}
	return err
}

// do posts the prepared request and waits for it.
func (l *link) do() error {
	if err := l.post(); err != nil {
		return err
	}
	return l.await(1)
}
