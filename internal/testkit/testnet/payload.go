package testnet

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
)

// maxPieceBits bounds one ragged Read or Write to 256 KiB.
const maxPieceBits = 18

// Payload names Size pseudo-random bytes. Each byte depends on the seed and on
// its position, so a lost, repeated or misplaced piece always shows, and two
// processes agree on the bytes without exchanging them.
type Payload struct {
	Seed uint64
	Size int
}

// Bytes returns the whole payload.
func (p Payload) Bytes() []byte {
	b := make([]byte, p.Size)
	p.fill(b, 0)
	return b
}

// Send writes the payload in ragged pieces, from one byte to 256 KiB.
func (p Payload) Send(w io.Writer) error {
	pieces := rand.New(rand.NewPCG(p.Seed, 1))
	buf := make([]byte, min(p.Size, 1<<maxPieceBits))
	for offset := 0; offset < p.Size; {
		piece := buf[:ragged(pieces, p.Size-offset)]
		p.fill(piece, offset)
		n, err := w.Write(piece)
		if err == nil && n != len(piece) {
			err = io.ErrShortWrite
		}
		if err != nil {
			return fmt.Errorf("seed %d: write at byte %d of %d: %w", p.Seed, offset+n, p.Size, err)
		}
		offset += n
	}
	return nil
}

// Verify reads exactly the payload's size in ragged pieces, and reports the
// first byte that differs or is missing.
func (p Payload) Verify(r io.Reader) error {
	pieces := rand.New(rand.NewPCG(p.Seed, 2))
	got := make([]byte, min(p.Size, 1<<maxPieceBits))
	want := make([]byte, len(got))
	for offset := 0; offset < p.Size; {
		n, err := r.Read(got[:ragged(pieces, p.Size-offset)])
		p.fill(want[:n], offset)
		if !bytes.Equal(got[:n], want[:n]) {
			i := 0
			for got[i] == want[i] {
				i++
			}
			return fmt.Errorf("seed %d: byte %d of %d is %#02x, want %#02x", p.Seed, offset+i, p.Size, got[i], want[i])
		}
		offset += n
		if err != nil && (offset < p.Size || !errors.Is(err, io.EOF)) {
			return fmt.Errorf("seed %d: read at byte %d of %d: %w", p.Seed, offset, p.Size, err)
		}
	}
	return nil
}

// VerifyAll is Verify for a stream that must end, in a bare io.EOF, right after
// the payload.
func (p Payload) VerifyAll(r io.Reader) error {
	if err := p.Verify(r); err != nil {
		return err
	}
	switch n, err := r.Read(make([]byte, 1)); {
	case n > 0:
		return fmt.Errorf("seed %d: the stream goes on after its %d bytes", p.Seed, p.Size)
	case err != io.EOF:
		return fmt.Errorf("seed %d: after all %d bytes, want a bare EOF: %w", p.Seed, p.Size, err)
	}
	return nil
}

// ragged returns a size from 1 to limit, each order of magnitude about as likely
// as the next.
func ragged(r *rand.Rand, limit int) int {
	return min(limit, 1+r.IntN(1<<r.IntN(maxPieceBits+1)))
}

// fill sets b to the payload's bytes from offset on. Under the race detector
// this loop would take most of a bulk test's time.
//
//go:norace
func (p Payload) fill(b []byte, offset int) {
	var edge [8]byte
	index := mix(p.Seed) + uint64(offset/8)
	if skip := offset % 8; skip != 0 {
		binary.LittleEndian.PutUint64(edge[:], mix(index))
		b = b[copy(b, edge[skip:]):]
		index++
	}
	for ; len(b) >= 8; b = b[8:] {
		binary.LittleEndian.PutUint64(b, mix(index))
		index++
	}
	binary.LittleEndian.PutUint64(edge[:], mix(index))
	copy(b, edge[:])
}

// mix returns output number i of the SplitMix64 generator.
func mix(i uint64) uint64 {
	z := (i + 1) * 0x9e3779b97f4a7c15
	z = (z ^ z>>30) * 0xbf58476d1ce4e5b9
	z = (z ^ z>>27) * 0x94d049bb133111eb
	return z ^ z>>31
}
