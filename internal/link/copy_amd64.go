//go:build !race

package link

import (
	"unsafe"

	"golang.org/x/sys/cpu"
)

// The runtime copies with REP MOVSB on Intel processors only. On AMD's it also
// beats vector moves, by far, when the other core holds the lines. The features
// here leave out the older ones, where the instruction is slow.
var fastStrings = cpu.X86.HasERMS && cpu.X86.HasAVX512

//go:noescape
func moveString(dst, src *byte, n int)

// Copy is the built-in copy, tuned for moving bytes to or from a ring. The two
// slices do not overlap.
func Copy(dst, src []byte) int {
	n := min(len(dst), len(src))
	if n < 4096 || !fastStrings {
		return copy(dst, src)
	}
	// Some AMD processors crawl when dst lies just above src within a page.
	if gap := (uintptr(unsafe.Pointer(&dst[0])) - uintptr(unsafe.Pointer(&src[0]))) % 4096; 0 < gap && gap < 64 {
		return copy(dst, src)
	}
	moveString(&dst[0], &src[0], n)
	return n
}
