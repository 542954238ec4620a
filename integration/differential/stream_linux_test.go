package differential

import (
	"bytes"
	"fmt"
	"math/bits"
	"sync"

	"github.com/go-rdma/rdma/internal/testkit/testnet"
)

// period is a prime, so that no buffer's size divides it. It is small because each new peer
// process makes the noise again.
const period = 262_139

var noise = sync.OnceValue(testnet.Payload{Size: period}.Bytes)

// stream is an endless sequence of bytes: the noise, from a place of the stream's own.
type stream uint64

// from returns the bytes from an offset to the end of the noise.
func (s stream) from(offset int) []byte {
	return noise()[(uint64(s)*100_003+uint64(offset))%period:]
}

func (s stream) fill(b []byte, offset int) {
	for n := 0; n < len(b); {
		n += copy(b[n:], s.from(offset+n))
	}
}

// check says where got differs from the stream, if it does.
func (s stream) check(got []byte, offset int) string {
	for len(got) > 0 {
		want := s.from(offset)
		n := min(len(got), len(want))
		if !bytes.Equal(got[:n], want[:n]) {
			i := 0
			for got[i] == want[i] {
				i++
			}
			end := min(i+8, n)
			return fmt.Sprintf("at byte %d the stream has %x, want %x", offset+i, got[i:end], want[i:end])
		}
		got, offset = got[n:], offset+n
	}
	return ""
}

// checker is a writer that expects a stream.
type checker struct {
	stream          stream
	offset, largest int
	wrong           string
}

func (c *checker) Write(p []byte) (int, error) {
	if c.wrong == "" {
		c.wrong = c.stream.check(p, c.offset)
	}
	c.offset, c.largest = c.offset+len(p), max(c.largest, len(p))
	return len(p), nil
}

// buffers has a pool for each power of two. New memory would take most of the tester's time.
var buffers [bits.UintSize]sync.Pool

// borrow returns zeros. giveBack takes how many of them may have changed.
func borrow(size int) (b []byte, giveBack func(used int)) {
	class := bits.Len(uint(size))
	whole, ok := buffers[class].Get().(*[]byte)
	if !ok {
		whole = new([]byte)
		*whole = make([]byte, 1<<class)
	}
	return (*whole)[:size:size], func(used int) {
		clear((*whole)[:used])
		buffers[class].Put(whole)
	}
}
