package pgas

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/go-rdma/rdma/rdmanet"
	"github.com/go-rdma/rdma/rdmanet/rma"
)

// The active messages, which have no payload.
const (
	handlePing   rma.HandlerID = iota // from either side
	handlePong                        // its answer
	handleRetire                      // the listener wants room for another connection
	handleExile                       // the listener counts the dialer as lost
)

// peers are the connections through which this rank uses others. Each is dialed
// on first use. When they are too many, the one that was used longest ago retires:
// it gets no new users, and is closed when the last has left. A user waits for
// nothing but the connection's own rank, so that always happens.
type peers struct {
	group *Group
	slots chan struct{} // one for each connection

	mu     sync.Mutex
	active map[Rank]*peer // connected or connecting, and not retired
	all    map[*peer]struct{}
	lost   map[Rank]*LostError
	clock  uint64
}

type peer struct {
	peers *peers
	rank  Rank
	ready chan struct{} // closed when endpoint or err is set
	quit  chan struct{}

	endpoint *rma.Endpoint
	shared   bool // on shared memory
	err      error
	windows  windows
	lastCall atomic.Uint64
	silence  atomic.Int32 // beats since a ping that has no answer

	// Under the lock of peers.
	users          int
	retired        bool
	usedAt, seenAt uint64
}

func (ps *peers) init(g *Group) {
	ps.group, ps.slots = g, make(chan struct{}, g.settings.MaxConnections)
	ps.active, ps.all, ps.lost = map[Rank]*peer{}, map[*peer]struct{}{}, map[Rank]*LostError{}
}

func (p *peer) use() *peer {
	p.peers.clock++
	p.users, p.usedAt = p.users+1, p.peers.clock
	return p
}

// atHand is acquire without waiting. It returns nil unless there is a connection.
func (ps *peers) atHand(rank Rank) *peer {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if p := ps.active[rank]; p != nil && p.endpoint != nil {
		return p.use()
	}
	return nil
}

// acquire returns a connection to another rank, which stays open until release.
func (ps *peers) acquire(ctx context.Context, rank Rank) (*peer, error) {
	if p := ps.atHand(rank); p != nil {
		return p, nil
	}
	p, err := ps.order(rank)
	if err != nil {
		return nil, err
	}
	select {
	case <-p.ready:
		err = p.err
	case <-ctx.Done():
		err = ctx.Err()
	}
	if err != nil {
		p.release()
		return nil, err
	}
	return p, nil
}

func (ps *peers) order(rank Rank) (*peer, error) {
	if err := ps.group.checkRank(rank); err != nil {
		return nil, err
	}
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if p := ps.active[rank]; p != nil {
		return p.use(), nil
	}
	if err := ps.lost[rank]; err != nil && ps.group.ctx.Err() == nil {
		return nil, err
	}
	p := &peer{peers: ps, rank: rank, ready: make(chan struct{}), quit: make(chan struct{}, 1)}
	if !ps.group.spawn(p.run) {
		return nil, ps.group.closedError()
	}
	ps.active[rank], ps.all[p] = p.use(), struct{}{}
	ps.makeRoom()
	return p, nil
}

// probe returns whether a rank is known to be lost, and otherwise sees to it that
// it will be known.
func (ps *peers) probe(rank Rank) error {
	p, err := ps.order(rank)
	if err == nil {
		p.release()
	}
	return err
}

func (ps *peers) makeRoom() {
	for len(ps.active) > cap(ps.slots) {
		var oldest *peer
		for p := range ps.all {
			if p.endpoint != nil && !p.retired && (oldest == nil || p.usedAt < oldest.usedAt) {
				oldest = p
			}
		}
		if oldest == nil {
			return // until one has connected
		}
		oldest.retire()
	}
}

func (p *peer) retire() {
	if !p.retired {
		p.retired = true
		delete(p.peers.active, p.rank)
	}
	if p.users == 0 {
		p.stop()
	}
}

func (p *peer) stop() {
	select {
	case p.quit <- struct{}{}:
	default:
	}
}

func (p *peer) release() {
	p.peers.mu.Lock()
	defer p.peers.mu.Unlock()
	if p.users--; p.users == 0 && p.retired {
		p.stop()
	}
}

// run is the life of a connection.
func (p *peer) run() {
	ps := p.peers
	ps.slots <- struct{}{} // every holder lets go when the group closes
	e, err := p.connect()
	if err != nil {
		err = p.failure(err)
	}
	ps.mu.Lock()
	p.endpoint, p.err = e, err
	ps.makeRoom()
	ps.mu.Unlock()
	close(p.ready)
	if err == nil {
		select {
		case <-e.Done(): // a listener never hangs up while it lives
			_ = p.failure(e.Err())
		case <-p.quit:
		case <-ps.group.ctx.Done():
		}
		_ = e.Close()
	}
	ps.mu.Lock()
	p.retire()
	delete(ps.all, p)
	ps.mu.Unlock()
	<-ps.slots
}

func (p *peer) connect() (*rma.Endpoint, error) {
	for {
		e, crowded, err := p.connectOnce()
		if !crowded {
			return e, err
		}
	}
}

// connectOnce reports whether the rank has admitted this one, but found no room in time.
func (p *peer) connectOnce() (e *rma.Endpoint, crowded bool, err error) {
	g := p.peers.group
	ctx, cancel := context.WithTimeout(g.ctx, g.settings.Timeout)
	defer cancel()
	select {
	case <-g.roster.complete:
	case <-ctx.Done():
		return nil, false, ctx.Err()
	}
	start := time.Now()
	c, _, err := g.dial(ctx, g.roster.address(p.rank), greeting{Group: g.id, To: p.rank})
	if err != nil {
		return nil, false, err
	}
	p.shared = rdmanet.Inspect(c).Transport == rdmanet.SharedMemory
	e, err = rma.NewEndpoint(ctx, c, &rma.Config{Handlers: map[rma.HandlerID]rma.Handler{
		handlePing:  answerPing,
		handlePong:  func(*rma.Endpoint, []byte) { p.silence.Store(0) },
		handleExile: func(*rma.Endpoint, []byte) { p.peers.exile(p.rank) },
		handleRetire: func(*rma.Endpoint, []byte) {
			p.peers.mu.Lock()
			defer p.peers.mu.Unlock()
			p.retire()
		},
	}})
	return e, err != nil && time.Since(start) >= g.settings.roomPatience(), err
}

// exile ends this rank, which another counts as lost. The rest then find it so too.
func (ps *peers) exile(by Rank) { ps.group.end(lostAsToldBy(uint64(ps.group.Rank()), by)) }

func (ps *peers) isLost(rank Rank) bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.lost[rank] != nil
}

// failure returns what an error of the connection means. A rank that is lost stays so.
func (p *peer) failure(err error) error {
	ps := p.peers
	if errors.Is(err, errExiled) {
		ps.exile(p.rank)
	}
	if err := ps.group.closedError(); err != nil {
		return err
	}
	for _, ownFault := range []error{syscall.EMFILE, syscall.ENFILE, syscall.ENOMEM, syscall.EADDRNOTAVAIL} {
		if errors.Is(err, ownFault) {
			return fmt.Errorf("pgas: connecting to rank %d: %w; lower Config.MaxConnections, or raise the limit", p.rank, err)
		}
	}
	return ps.lose(&LostError{Rank: p.rank, cause: err})
}

// lose ends the connections to a rank, whose memory may well be mapped still. It
// returns the first error that the rank was lost with.
func (ps *peers) lose(err *LostError) *LostError {
	defer ps.group.sessions.exile(err.Rank)
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.lost[err.Rank] == nil {
		ps.lost[err.Rank] = err
	}
	for p := range ps.all {
		if p.rank == err.Rank {
			p.retire()
			p.stop()
		}
	}
	return ps.lost[err.Rank]
}
