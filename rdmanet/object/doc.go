// Package object sends Go values without serialization, over any net.Conn. On a
// connection from package rdmanet they go straight into the ring and out of it.
// Both sides must have the same word size and byte order.
//
// # Graphs
//
// A [Sender] and a [Receiver] move ordinary values: structs with their unexported
// fields, pointers, slices, arrays, strings, maps, time.Time, netip.Addr, and
// interfaces that hold a type given to [Register]. Within one value, shared
// pointers, maps and slices stay shared, and cycles stay cycles. The results are
// ordinary values, which the program may keep and change.
//
// Two references are shared if they have the same type, address and length. So a
// pointer to a field or an element arrives as a pointer to a copy of it, and
// slices that merely overlap arrive as separate copies. A slice arrives with a
// capacity equal to its length.
//
// # Arenas
//
// An [Arena] is one block of memory whose values refer to each other by offsets:
// [Ref], [Slice] and [String]. It travels as it is, through an [ArenaSender] or as
// the bytes from [Seal], and is used in place through a [View].
package object
