package wire

import "fmt"

// Offset counts the bytes of one direction of a stream.
type Offset uint64

// LeaseID numbers the leases of a stream, from one.
type LeaseID uint32

// Marker ends the bare part of a direction of the lifeline. Records follow it.
type Marker struct {
	Hash  Token // of the reader's token and the session
	Token Token // the writer's, which the reader returns through the session
}

// MarkerSize is the length of a marker.
const MarkerSize = 2 * len(Token{})

// Append appends the marker's bytes.
func (m Marker) Append(b []byte) []byte { return append(append(b, m.Hash[:]...), m.Token[:]...) }

// Record says where the next run of a direction is:
//
//	kind (1 byte), zeros (3), length or lease (4), offset (8)
type Record struct {
	Offset Offset
	Length int     // of a data record, whose bytes follow on the lifeline
	Lease  LeaseID // of a link record, and otherwise zero
	// Overflow says of a data record that the run before it ends at Offset, on a sound link.
	Overflow bool
}

// RecordSize is the length of a record without its data.
const RecordSize = 16

// MaxRecord is the most data in a record: all that a ring can hold.
const MaxRecord = 64 << 20

const (
	dataRecord     = 1
	linkRecord     = 2
	overflowRecord = 3
)

// Append appends the record's bytes.
func (r Record) Append(b []byte) []byte {
	kind, value := byte(dataRecord), uint32(r.Length)
	if r.Lease != 0 {
		kind, value = linkRecord, uint32(r.Lease)
	} else if r.Overflow {
		kind = overflowRecord
	}
	return order.AppendUint64(order.AppendUint32(append(b, kind, 0, 0, 0), value), uint64(r.Offset))
}

// ParseRecord checks a record's form.
func ParseRecord(b *[RecordSize]byte) (Record, error) {
	r, value := Record{Offset: Offset(order.Uint64(b[8:]))}, order.Uint32(b[4:])
	switch kind := order.Uint32(b[:]); {
	case (kind == dataRecord<<24 || kind == overflowRecord<<24) && value > 0 && value <= MaxRecord:
		r.Length, r.Overflow = int(value), kind == overflowRecord<<24
	case kind == linkRecord<<24 && value > 0:
		r.Lease = LeaseID(value)
	default:
		return Record{}, fmt.Errorf("the peer sent % x in place of a record", b[:8])
	}
	return r, nil
}
