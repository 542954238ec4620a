// Package ringbuf is the arithmetic of a credit-based ring: which bytes may be
// written, which may be read, and which messages a queue pair must carry to
// keep both ends informed. It touches no memory and does no I/O.
//
// Every value that comes from the peer is checked here before it is believed.
//
// Programs use package rdmanet, which is built on this one.
package ringbuf

import (
	"cmp"
	"errors"
	"fmt"
)

// ErrProtocol is wrapped by every error about a value that no correct peer sends.
var ErrProtocol = errors.New("the peer broke the ring protocol")

// Size is the capacity of a ring in bytes.
type Size uint32

// The bounds of a valid Size.
const (
	MinSize Size = 64
	MaxSize Size = 64 << 20
)

// Valid reports whether s is a power of two from MinSize to MaxSize.
func (s Size) Valid() bool { return s >= MinSize && s <= MaxSize && s&(s-1) == 0 }

// Pos counts bytes from the start of a link. It never wraps.
type Pos uint64

// Span is a run of bytes in a ring's memory.
type Span struct{ Offset, Length int }

// In returns the span's part of a ring's memory.
func (s Span) In(ring []byte) []byte {
	return ring[s.Offset : s.Offset+s.Length : s.Offset+s.Length]
}

// Span returns where the bytes from one position to another lie, as far as they
// go before the ring wraps.
func (s Size) Span(from, to Pos) Span {
	offset := from & Pos(s-1)
	return Span{Offset: int(offset), Length: int(min(to-from, Pos(s)-offset))}
}

// Writer tracks the sending end of a ring.
type Writer struct {
	size     Size
	written  Pos
	credited Pos
	window   int // how much of the memory may be used; zero is all
	origin   Pos // whose byte lies at the start of the memory
}

// NewWriter returns the sending end of a ring whose next byte is at start. What
// lies before counts as unread until Credit says otherwise.
func NewWriter(size Size, start Pos) Writer {
	return Writer{size: size, written: start, credited: start - min(start, Pos(size))}
}

// Written returns how far the stream has been written.
func (w *Writer) Written() Pos { return w.written }

// Credited returns how far the peer is known to have read.
func (w *Writer) Credited() Pos { return w.credited }

// Space returns where the next bytes go. It is empty when the ring is full, or the
// window used up.
func (w *Writer) Space() Span { return w.Span(w.written, w.End()) }

// End returns how far the stream can be written without more credit or a wider window.
func (w *Writer) End() Pos {
	if w.window == 0 {
		return w.credited + Pos(w.size)
	}
	return min(w.credited+Pos(w.size), w.origin+Pos(w.window))
}

// Window returns how much of the start of the memory may be used.
func (w *Writer) Window() int { return cmp.Or(w.window, int(w.size)) }

// SetWindow changes that. It holds all that has been written since the last Rewind.
func (w *Writer) SetWindow(bytes int) {
	if w.window = bytes; bytes >= int(w.size) {
		w.window = 0
	}
}

// IsAtWindowsEnd reports whether credit alone would make no room.
func (w *Writer) IsAtWindowsEnd() bool { return w.window != 0 && w.written == w.origin+Pos(w.window) }

// Span is [Size.Span] for bytes that have been written since the last Rewind.
func (w *Writer) Span(from, to Pos) Span { return w.size.Span(from-w.origin, to-w.origin) }

// IsEmpty reports whether the peer is known to have read all.
func (w *Writer) IsEmpty() bool { return w.credited == w.written }

// Rewind has the next byte of an empty ring go to the start of its memory. The reader must
// be given that position as its origin.
func (w *Writer) Rewind() { w.origin = w.written }

// Reach returns how far into the memory the bytes go that have been written since the last
// Rewind, or zero if there are none past a position.
func (w *Writer) Reach(since Pos) int {
	if w.written <= since {
		return 0
	}
	return int(min(w.written-w.origin, Pos(w.size)))
}

// Advance records that the first n bytes of Space have been filled.
func (w *Writer) Advance(n int) { w.written += Pos(n) }

// Credit takes the peer's word that it has read up to pos.
func (w *Writer) Credit(pos Pos) error {
	if pos < w.credited || pos > w.written {
		return fmt.Errorf("%w: it has read to %d, outside %d to %d", ErrProtocol, pos, w.credited, w.written)
	}
	w.credited = pos
	return nil
}

// Reader tracks the receiving end of a ring.
type Reader struct {
	size    Size
	read    Pos
	arrived Pos
	origin  Pos
}

// NewReader returns the receiving end of a ring whose next byte is at start.
func NewReader(size Size, start Pos) Reader { return Reader{size: size, read: start, arrived: start} }

// Consumed returns how far the stream has been read.
func (r *Reader) Consumed() Pos { return r.read }

// Arrived returns the furthest position that Arrive has accepted.
func (r *Reader) Arrived() Pos { return r.arrived }

// Data returns where the next bytes lie. It is empty when the ring is.
func (r *Reader) Data() Span { return r.size.Span(r.read-r.origin, r.arrived-r.origin) }

// SetOrigin takes the position of the writer's last Rewind. Any value is safe.
func (r *Reader) SetOrigin(origin Pos) { r.origin = origin }

// Advance records that the first n bytes of Data have been read.
func (r *Reader) Advance(n int) { r.read += Pos(n) }

// Arrive takes the peer's word that it has written up to pos. The news of an earlier
// stream's last bytes can come late, so a position that lies behind changes nothing.
func (r *Reader) Arrive(pos Pos) error {
	if limit := r.read + Pos(r.size); pos > limit {
		return fmt.Errorf("%w: it has written to %d with credit up to %d", ErrProtocol, pos, limit)
	}
	r.arrived = max(r.arrived, pos)
	return nil
}
