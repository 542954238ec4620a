package ringbuf

// Immediate is the word that travels with a write and tells the receiver of it.
//
//	bit  31     30 … 25    24 … 19   18 … 0
//	     zero   receives   units     length
//
// receives counts receive requests posted again, units counts thirty-seconds of the
// ring read, and length counts bytes written, all since the sender's previous immediate.
type Immediate uint32

const (
	reservedBit   = 1 << 31
	receivesShift = 25
	unitsShift    = 19
	creditMask    = 1<<6 - 1
	lengthMask    = 1<<unitsShift - 1

	unitsPerRing = 32

	// maxMessage is the longest write. Longer runs are cut so that the reader
	// can start on the first part while the rest is on the wire.
	maxMessage = 256 << 10
)

func newImmediate(length, units, receives int) Immediate {
	return Immediate(receives<<receivesShift | units<<unitsShift | length)
}

func (i Immediate) length() int   { return int(i & lengthMask) }
func (i Immediate) units() int    { return int(i >> unitsShift & creditMask) }
func (i Immediate) receives() int { return int(i >> receivesShift & creditMask) }
