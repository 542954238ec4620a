// Package memfd is memory outside the Go heap that another process can map.
package memfd

import (
	"math/bits"
	"os"
)

// ID names a file between two processes.
type ID uint64

// Page is the number of a page within a Memory.
type Page int64

var pageShift = bits.TrailingZeros(uint(os.Getpagesize()))

// PageOf returns the page that holds the byte at offset.
func PageOf(offset int64) Page { return Page(offset >> (pageShift & 63)) }

// Offset returns where the page starts.
func (p Page) Offset() int64 { return int64(p) << pageShift }
