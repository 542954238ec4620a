package sock

// Ending is what follows the input that a stand-in socket holds.
type Ending uint8

// The endings.
const (
	Open    Ending = iota // a read would block
	Ended                 // a read gives zero
	Aborted               // a read fails with ECONNRESET
)

// NoWrites is the room of a socket on which writes fail with EPIPE.
const NoWrites = -1

// Outcome is what a function has done to a stand-in.
type Outcome struct {
	Done    bool   // its result
	Taken   int    // how much of the input has been read
	Written []byte // what has been written
	Shut    bool   // the socket has been shut for writing
}
