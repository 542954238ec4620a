package rc

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"

	"github.com/go-rdma/rdma/internal/fabric"
	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/ringbuf"
)

type role uint8

const (
	dialer role = iota
	listener
)

// A set-up message is a fabric.Message and then a grant, which is all zeros
// unless the sender gives access to its ring:
//
//	address (8 bytes), remote key (4), number of receives (4), big-endian
const (
	grantSize = 16
	slotSize  = fabric.MessageSize + grantSize

	// setupReceives are posted before the connection exists: one for each
	// message and one for the probe.
	setupReceives = fabric.MaxMessages + 1

	// maxMTU is the largest packet of any fabric. Ring memory is at least this
	// large, so that the probe fits however small the ring.
	maxMTU = 4096
)

// session is a link during set-up. The link's lock guards what completions
// change: see setupState.
type session struct {
	*link
	fabric   *Fabric
	settings *settings.Settings
	role     role
	queues   Depth

	mailbox    []byte // receive slots, then send slots
	mailboxKey LocalKey
	sent, read int // messages

	size      ringbuf.Size
	inKeys    Keys
	peerGrant [grantSize]byte
}

// setupState is what the peer and the device have done so far during set-up.
type setupState struct {
	messages int  // received
	probed   bool // the peer's probe has arrived
	sending  int  // set-up requests without a completion
	done     bool // the ring may use the send queue
}

func newSession(f *Fabric, qp QueuePair, s *settings.Settings, r role) *session {
	queues := f.Queues
	if queues == (Depth{}) {
		queues = defaultQueues
	}
	return &session{link: newLink(qp, f.Budget, s.StallTimeout), fabric: f, settings: s, role: r, queues: queues}
}

// Affordable leaves it to Admit, which pins the first memory.
func (s *session) Affordable() error { return nil }

// Admit makes the queues and connects them, on either side.
func (s *session) Admit(ctx context.Context) error {
	if err := s.createQueues(); err != nil {
		if s.role == listener {
			s.qp.Reject(reason.Of(err).Code)
		}
		return err
	}
	return s.qp.Establish(ctx)
}

func (s *session) createQueues() (err error) {
	if err := s.pin(queueMemory); err != nil {
		return err
	}
	// The listener's probe may still hold a slot when the ring starts.
	depth := Depth{Send: max(s.queues.Send+1, setupReceives), Receive: s.queues.Receive + setupReceives}
	if s.limits, err = s.qp.Create(depth, s.link); err != nil {
		return err
	}
	var keys Keys
	if s.mailbox, keys, err = s.register(2*setupReceives*slotSize, LocalAccess); err != nil {
		return err
	}
	s.mailboxKey = keys.Local
	return s.qp.PostReceives(setupReceives, s.mailbox[:setupReceives*slotSize], keys.Local)
}

// register maps fresh pages and registers them, within the budget.
func (s *session) register(size int, access Access) ([]byte, Keys, error) {
	page := os.Getpagesize()
	size = (size + page - 1) / page * page
	if err := s.pin(settings.Size(size)); err != nil {
		return nil, Keys{}, err
	}
	mem, err := fabric.MapPages(size)
	if err != nil {
		return nil, Keys{}, err
	}
	s.mappings = append(s.mappings, mem)
	keys, err := s.qp.Register(mem, access)
	return mem, keys, err
}

func (s *session) pin(n settings.Size) error {
	if err := s.budget.Take(n); err != nil {
		return err
	}
	s.pinned += n
	return nil
}

func (s *session) Refuse(code reason.Code) bool {
	s.qp.Reject(code)
	s.Close()
	return true
}

func (s *session) Send(ctx context.Context, m *fabric.Message) error {
	return s.sendMessage(ctx, m, nil)
}

func (s *session) Grant(ctx context.Context, m *fabric.Message) error {
	grant := binary.BigEndian.AppendUint64(nil, uint64(s.inKeys.Addr))
	grant = binary.BigEndian.AppendUint32(grant, uint32(s.inKeys.Remote))
	grant = binary.BigEndian.AppendUint32(grant, uint32(s.queues.Receive))
	return s.sendMessage(ctx, m, grant)
}

func (s *session) sendMessage(ctx context.Context, m *fabric.Message, grant []byte) error {
	if s.sent == fabric.MaxMessages {
		return errors.New("too many set-up messages")
	}
	slot := s.slot(setupReceives + s.sent)
	s.sent++
	copy(slot[copy(slot, m[:]):], grant)
	return s.postAndWait(ctx, Send{Op: OpSend, Data: slot, Key: s.mailboxKey})
}

func (s *session) slot(i int) []byte { return s.mailbox[i*slotSize : (i+1)*slotSize] }

// postAndWait sends one request and waits for the peer's device to take it.
func (s *session) postAndWait(ctx context.Context, send Send) error {
	s.postSignalled(send)
	return s.await(ctx, func() bool { return s.setup.sending == 0 })
}

func (s *session) postSignalled(send Send) {
	send.Signal = true
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setup.sending++
	if s.err == nil {
		if err := s.qp.PostSends([]Send{send}); err != nil {
			s.failLocked(err, 0)
		}
	}
}

func (s *session) Receive(ctx context.Context, m *fabric.Message) error {
	if err := s.await(ctx, func() bool { return s.setup.messages > s.read }); err != nil {
		return err
	}
	slot := s.slot(s.read)
	s.read++
	copy(s.peerGrant[:], slot[copy(m[:], slot):])
	return nil
}

// await waits until done, which is called under the link's lock, is true.
func (s *session) await(ctx context.Context, done func() bool) error {
	s.qp.Waiting(true)
	defer s.qp.Waiting(false)
	look := func() (bool, error) {
		s.mu.Lock()
		defer s.mu.Unlock()
		return done(), s.err
	}
	for {
		ok, err := look()
		if !ok && err != nil {
			// A disconnect can overtake the completions before it.
			s.Stop()
			ok, _ = look()
		}
		if ok {
			return nil
		}
		if err != nil {
			return err
		}
		select {
		case <-s.changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *session) Identity() []byte {
	from, to := s.qp.Addrs()
	if s.role == listener {
		from, to = to, from
	}
	return fmt.Appendf(nil, "rdma %v %v", from, to)
}

// Vouch has nothing to check on the dialer's side, where the fabric itself has
// led to the host that was dialed.
func (s *session) Vouch(tcp fabric.Ends) error {
	local, remote := s.qp.Addrs()
	claimed := tcp.Remote.Addr()
	sameHost := local.Addr() == remote.Addr() || remote.Addr().IsLoopback()
	if s.role == dialer || claimed == remote.Addr() || s.settings.RDMAAddr(claimed) == remote.Addr() ||
		claimed.IsLoopback() && sameHost {
		return nil
	}
	return reason.New(reason.Untrusted, fmt.Sprintf("%v announced a connection from %v", remote.Addr(), claimed))
}

func (s *session) RingSize() ringbuf.Size {
	if s.settings.RingSize != 0 {
		return ringbuf.Size(s.settings.RingSize)
	}
	return s.fabric.ringSize()
}

func (s *session) Reserve(size ringbuf.Size) (err error) {
	if err := s.failure(); err != nil {
		return err
	}
	s.size = size
	var out Keys
	if s.out, out, err = s.register(max(int(size), maxMTU), LocalAccess); err != nil {
		return err
	}
	if s.in, s.inKeys, err = s.register(max(int(size), maxMTU), RemoteWrite); err != nil {
		return err
	}
	s.out, s.in, s.outKey = s.out[:size], s.in[:size], out.Local
	return s.qp.PostReceives(s.queues.Receive, nil, 0)
}

func (s *session) failure() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.err
}

func (s *session) Attach() error {
	flow, err := ringbuf.NewFlow(ringbuf.Limits{
		Ring:         s.size,
		Sends:        s.queues.Send,
		Receives:     s.queues.Receive,
		PeerReceives: int(binary.BigEndian.Uint32(s.peerGrant[12:])),
	})
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.flow = flow
	s.peerRing = RemoteAddr(binary.BigEndian.Uint64(s.peerGrant[:]))
	s.peerKey = RemoteKey(binary.BigEndian.Uint32(s.peerGrant[8:]))
	s.batch = make([]Send, 0, min(s.queues.Send, maxBatch))
	return nil
}

// Link sends one full packet each way. Set-up messages are small, so they get
// through a path whose MTU is too small for data.
//
// The dialer's goes last, and the listener waits for nothing else. So when the
// dialer has a link the listener has one too, whatever becomes of the path.
func (s *session) Link(ctx context.Context) (fabric.Link, error) {
	probe := Send{
		Op: OpWriteImmediate, Data: s.out[:min(s.limits.MTU, maxMTU)], Key: s.outKey,
		Remote: s.peerRing, RemoteKey: s.peerKey,
	}
	if s.role == listener {
		s.postSignalled(probe)
	}
	err := s.await(ctx, func() bool { return s.setup.probed })
	if err == nil && s.role == dialer {
		err = s.postAndWait(ctx, probe)
	}
	if err != nil {
		return nil, reason.Wrap(reason.SetupFailed, fmt.Sprintf("sending %d bytes each way", s.limits.MTU), err)
	}
	_, remote := s.qp.Addrs()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.err == nil {
		s.dog.path = s.fabric.paths.join(pathKey{device: s.qp.Device(), host: remote.Addr()})
	}
	s.setup.done = true
	s.pump()
	return s.link, nil
}

func (s *session) Close() {
	s.Stop()
	s.Free()
}
