package shm

import (
	"encoding/binary"
	"errors"
	"math"
	"net"
	"os"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/go-rdma/rdma/internal/link"
	"github.com/go-rdma/rdma/internal/memfd"
	"github.com/go-rdma/rdma/internal/wire"
	"github.com/go-rdma/rdma/ringbuf"
)

// A chunk is one memfd, with slots for links of one size. It holds each side's word that
// it is awake, a ready word for each side and each linksPerWord slots, a board for each slot,
// and then, each on its own pages, the ring that the client writes and the server's for each slot.
const (
	linksPerWord = 32
	bitsPerWord  = 2 * linksPerWord
	// Each chunk has three times the slots of those before it, so that a peer takes few
	// mappings. Only pages that are in use take memory.
	firstSlots = 64
	maxSlots   = 4096
	// maxChunkBytes bounds the rings of a chunk that has more than one slot.
	maxChunkBytes = min(4<<30, math.MaxInt/32+1)
)

type chunkID uint32

type chunk struct {
	id     chunkID
	size   ringbuf.Size
	memory []byte
	awake  *[2]line  // by role: not zero while it is sure to sweep its ready words
	ready  [][2]line // by the role that is to wake
	boards []board
	rings  []byte
	taken  []bool       // by slot
	wakers []link.Waker // by bit of the ready words: of the last call that has slept there
	used   int          // one more than the last slot that has had a link
}

func ringBytes(size ringbuf.Size) int { return max(int(size), os.Getpagesize()) }

func words(slots int) int { return (slots + linksPerWord - 1) / linksPerWord }

func headerBytes(slots int) int {
	n, page := (1+words(slots))*int(unsafe.Sizeof([2]line{}))+slots*int(unsafe.Sizeof(board{})), os.Getpagesize()
	return (n + page - 1) / page * page
}

func chunkBytes(size ringbuf.Size, slots int) int {
	return headerBytes(slots) + slots*2*ringBytes(size)
}

func newChunk(id chunkID, size ringbuf.Size, slots int, memory []byte) *chunk {
	_ = unix.Madvise(memory, unix.MADV_NOHUGEPAGE) // or one byte could make several whole rings resident
	c := &chunk{id: id, size: size, memory: memory, rings: memory[headerBytes(slots):], taken: make([]bool, slots)}
	c.wakers = make([]link.Waker, words(slots)*bitsPerWord)
	pairs := unsafe.Slice((*[2]line)(unsafe.Pointer(&memory[0])), 1+words(slots))
	c.awake, c.ready = &pairs[0], pairs[1:]
	c.boards = unsafe.Slice((*board)(unsafe.Pointer(&memory[len(pairs)*int(unsafe.Sizeof(pairs[0]))])), slots)
	return c
}

// ring returns the pages that one role writes in a slot.
func (c *chunk) ring(slot int, r role) []byte {
	n := ringBytes(c.size)
	return c.rings[(2*slot+int(r))*n:][:n:n]
}

// place is where a link lies, and its number in the session.
type place struct {
	chunk chunkID
	slot  uint32
	link  wire.LinkID
}

func (p place) token() (t wire.Token) {
	_, _ = binary.Encode(t[:], binary.BigEndian, [3]uint32{uint32(p.chunk), p.slot, uint32(p.link)})
	return t
}

func placeOf(t wire.Token) place {
	word := binary.BigEndian.Uint32
	return place{chunk: chunkID(word(t[:])), slot: word(t[4:]), link: wire.LinkID(word(t[8:]))}
}

// arena is the memory of a session's links. The server makes it and hands out its
// slots. It is unmapped when the session is closed and the last link freed.
type arena struct {
	session *session

	mu     sync.Mutex
	chunks []*chunk
	freed  map[ringbuf.Size][]place // by this side, the oldest first
	last   wire.LinkID
	live   atomic.Int32
	closed bool
}

// nextSlots returns how many slots the next chunk of a size has.
func (a *arena) nextSlots(size ringbuf.Size) (slots int) {
	for _, c := range a.chunks {
		if c.size == size {
			slots += 3 * len(c.taken)
		}
	}
	return max(1, min(max(slots, firstSlots), maxSlots, maxChunkBytes/(2*ringBytes(size))))
}

func (a *arena) allocate(spec link.Spec) (place, *link.Link, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return place{}, nil, net.ErrClosed
	}
	if err := a.session.budget.TakeToGrow(linkCost); err != nil {
		return place{}, nil, err
	}
	p, err := a.findSlot(spec.Size)
	if err != nil {
		a.session.budget.Return(linkCost)
		return place{}, nil, err
	}
	a.last++
	p.link = a.last
	return p, a.open(spec, p), nil
}

func (a *arena) findSlot(size ringbuf.Size) (place, error) {
	if freed := a.freed[size]; len(freed) > 0 {
		p := freed[0]
		if a.freed[size] = freed[1:]; a.chunks[p.chunk].boards[p.slot].reuse() {
			return p, nil
		}
		a.freed[size] = append(a.freed[size], p) // the client still has it
	}
	for _, c := range a.chunks {
		if c.size == size && c.used < len(c.taken) {
			return place{chunk: c.id, slot: uint32(c.used)}, nil
		}
	}
	slots := a.nextSlots(size)
	m, err := memfd.New(chunkBytes(size, slots))
	if err != nil {
		return place{}, err
	}
	if err := a.session.sendChunk(wire.Message{Kind: wire.Chunk, Ring: size, Count: uint32(slots)}, m); err != nil {
		m.Free()
		return place{}, err
	}
	c := newChunk(chunkID(len(a.chunks)), size, slots, m.Bytes)
	a.chunks = append(a.chunks, c)
	return place{chunk: c.id}, nil
}

// maxChunks is far more than a session needs: one for each 4,096 links, and a few for
// each size. It keeps a server from using up its client's address space.
const maxChunks = 256

// receive maps the server's next chunk.
func (a *arena) receive(m wire.Message, fd int) error {
	if fd == noFile {
		return os.NewSyscallError("receiving the peer's memory", unix.EMFILE)
	}
	defer func() { _ = unix.Close(fd) }()
	a.mu.Lock()
	defer a.mu.Unlock()
	slots := a.nextSlots(m.Ring)
	if a.session.role != client || a.closed || int(m.Count) != slots || len(a.chunks) == maxChunks {
		return errors.New("the peer sent memory that was not due")
	}
	memory, err := memfd.Map(fd, chunkBytes(m.Ring, slots), true)
	if err == nil {
		a.chunks = append(a.chunks, newChunk(chunkID(len(a.chunks)), m.Ring, slots, memory))
	}
	return err
}

func (a *arena) join(spec link.Spec, p place) (*link.Link, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.closed {
		return nil, net.ErrClosed
	}
	if uint64(p.chunk) < uint64(len(a.chunks)) {
		if c := a.chunks[p.chunk]; c.size == spec.Size && uint64(p.slot) < uint64(len(c.taken)) && !c.taken[p.slot] {
			if err := a.session.budget.TakeToGrow(linkCost); err != nil {
				c.boards[p.slot].free(client, func() {}) // or the server could never use the slot again
				return nil, err
			}
			return a.open(spec, p), nil
		}
	}
	return nil, errors.New("the peer offered a link that is not in its arena")
}

func (a *arena) open(spec link.Spec, p place) *link.Link {
	c, slot, r := a.chunks[p.chunk], int(p.slot), a.session.role
	d := &driver{arena: a, chunk: c, place: p, role: r, failed: spec.Failed, board: &c.boards[slot], window: link.FirstWindow}
	d.mine, d.theirs = &d.board.sides[r], &d.board.sides[1-r]
	c.taken[slot] = true
	c.used = max(c.used, slot+1)
	a.live.Add(1)
	d.link = link.Link{
		Driver: d, Out: c.ring(slot, r)[:c.size], In: c.ring(slot, 1-r)[:c.size], Chunk: copyChunk, PollCost: 1,
		SharedMemory: d, OutOrigin: &d.mine[link.Arrived].origin, InOrigin: &d.theirs[link.Arrived].origin,
	}
	return &d.link
}

// free gives up this side's use of a slot.
func (a *arena) free(d *driver) {
	a.mu.Lock()
	defer a.mu.Unlock()
	slot := int(d.place.slot)
	d.chunk.taken[slot] = false
	d.board.free(a.session.role, func() {
		d.Trim(d.chunk.ring(slot, client))
		d.Trim(d.chunk.ring(slot, server))
	})
	if a.session.role == server {
		if a.freed == nil {
			a.freed = map[ringbuf.Size][]place{}
		}
		a.freed[d.chunk.size] = append(a.freed[d.chunk.size], d.place)
	}
	d.Resize(link.FirstWindow)
	a.session.budget.Return(linkCost)
	a.live.Add(-1)
	a.unmapIfDone()
}

func (a *arena) close() {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.closed = true
	a.unmapIfDone()
}

func (a *arena) unmapIfDone() {
	if a.closed && a.live.Load() == 0 {
		for _, c := range a.chunks {
			link.UnmapPages(c.memory)
		}
		a.chunks = nil
	}
}
