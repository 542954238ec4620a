// Package message has the requests that one rank makes of another, and their
// replies. Numbers are little-endian. The version is in the greeting of a connection.
package message

import "encoding/binary"

// Op is a kind of request.
type Op uint8

// The requests, with the fields that they use and, after the arrow, those of the
// reply. Those up to Fetch change nothing.
const (
	Resolve  Op = iota + 1 // A offset → A base, Data key of its region
	Describe               // ID → Data descriptor
	Len                    // ID → A
	Load                   // ID, Key → Data value, A offset of the table's header
	Scan                   // ID, A least hash → Data keys and values, A next hash or zero
	At                     // ID, A index, B End → Data
	Index                  // ID, Value → A
	Range                  // ID, A index → Data values
	Step                   // ID, A element or zero, B End that it goes to → A element
	Walk                   // ID, A element or zero, Key elements before it → Data elements, A the next or zero
	Fetch                  // ID, Key elements → Data elements and values, A how many it looked at

	Directory // Value the addresses of all ranks
	Arrive    // A barrier
	Release   // A barrier
	Copy      // ID size, A destination, B source, Key nanoseconds to wait for a connection
	Malloc    // A size → A offset
	Free      // A offset
	Create    // ID or zero, A Shape, B element size or seed, Value descriptor → A ID
	Clear     // ID → for a list, Data elements that were unlinked
	Destroy   // ID → for a list that is not empty, as Clear
	Store     // ID, Key, Value, A Condition, Expect → Data the value that it has instead
	Delete    // ID, Key → Data
	Set       // ID, A index, Value
	Insert    // ID, A index, B End, Value
	Remove    // ID, A index, B End → Data
	Link      // ID, A neighbour or zero, B End that it goes towards, Key element
	Unlink    // ID, A element, or B End → A element
	Keep      // ID, Value → A element
	Replace   // ID, Key element, Value
	Drop      // ID, Key elements → Data the value, if there is one element
	DropAll   // ID
)

// Repeatable reports whether a caller may give the request up without learning its outcome.
func (op Op) Repeatable() bool { return op <= Fetch || op == Arrive }

// Shape is how a container is stored.
type Shape uint64

// The shapes.
const (
	Table Shape = iota + 1
	Ring
	Chain
)

// End stands for an index or an element, unless it is zero.
type End = uint64

// The ends.
const (
	Front End = iota + 1
	Back
)

// Condition says when a Store takes effect.
type Condition = uint64

// The conditions.
const (
	Always Condition = iota
	IfAbsent
	IfEqual
)

// Status is the outcome of a request.
type Status uint8

// The statuses.
const (
	OK      Status = iota
	Absent         // no such key or value, or the container is empty
	Present        // the condition of a Store does not hold for the value in Data
	BadAddress
	NoMemory
	NotAllocated
	NoContainer
	BadIndex // A is the length
	NoElement
	Busy        // no connection for a Copy came in time
	Lost        // A is the rank that a Copy needs
	Unreachable // Data is the text of the error
	Failed
	Closed
)

// Request is what a rank asks.
type Request struct {
	Op                 Op
	ID, A, B           uint64
	Key, Value, Expect []byte
}

// Reply is the answer. With Failed, Data is the text of the error.
type Reply struct {
	Status Status
	A      uint64
	Data   []byte
}

// AppendItem appends a byte string with its length.
func AppendItem(b, item []byte) []byte {
	return append(binary.AppendUvarint(b, uint64(len(item))), item...)
}

// CutItem takes what AppendItem appended off the start of b.
func CutItem(b []byte) (item, rest []byte, ok bool) {
	n, size := binary.Uvarint(b)
	if size <= 0 || n > uint64(len(b)-size) {
		return nil, nil, false
	}
	return b[size:][:n:n], b[size:][n:], true
}

// Words returns the 64-bit numbers that b holds.
func Words(b []byte) []uint64 {
	words := make([]uint64, len(b)/8)
	for i := range words {
		words[i] = binary.LittleEndian.Uint64(b[8*i:])
	}
	return words
}

// AppendWords is the reverse of Words.
func AppendWords(b []byte, words ...uint64) []byte {
	for _, w := range words {
		b = binary.LittleEndian.AppendUint64(b, w)
	}
	return b
}

// Append encodes the request.
func (r *Request) Append(b []byte) []byte {
	b = AppendWords(append(b, byte(r.Op)), r.ID, r.A, r.B)
	return append(AppendItem(AppendItem(b, r.Key), r.Expect), r.Value...)
}

// ParseRequest returns a request that refers to b.
func ParseRequest(b []byte) (r Request, ok bool) {
	if len(b) < 25 {
		return r, false
	}
	r = Request{Op: Op(b[0]), ID: binary.LittleEndian.Uint64(b[1:]), A: binary.LittleEndian.Uint64(b[9:]), B: binary.LittleEndian.Uint64(b[17:])}
	if r.Key, b, ok = CutItem(b[25:]); ok {
		r.Expect, r.Value, ok = CutItem(b)
	}
	return r, ok
}

// Append encodes the reply.
func (r *Reply) Append(b []byte) []byte {
	return append(AppendWords(append(b, byte(r.Status)), r.A), r.Data...)
}

// ParseReply returns a reply that refers to b.
func ParseReply(b []byte) (r Reply, ok bool) {
	if len(b) < 9 {
		return r, false
	}
	return Reply{Status: Status(b[0]), A: binary.LittleEndian.Uint64(b[1:]), Data: b[9:]}, true
}

// Failure returns the reply for a request that has failed for a reason without a status.
func Failure(text string) Reply { return Reply{Status: Failed, Data: []byte(text)} }
