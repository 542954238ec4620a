package ccall

import "unsafe"

//go:linkname cgocall runtime.cgocall
//go:noescape
func cgocall(function uintptr, argument unsafe.Pointer) int32

// The addresses of the assembly routines, which follow C's convention.
var callRoutine, loadRoutine, storeRoutine uintptr

type call struct {
	function uintptr
	args     [6]uintptr
	result   uintptr
}

// Call calls a function of up to six integers or pointers.
func Call(function uintptr, args []uintptr) uintptr {
	c := call{function: function}
	copy(c.args[:len(args)], args)
	cgocall(callRoutine, unsafe.Pointer(&c))
	return c.result
}

// KeepSystemStack saves the word that purego overwrites. The goroutine must be locked to
// its thread until it has called restore.
func KeepSystemStack() (restore func()) {
	var word uintptr
	cgocall(loadRoutine, unsafe.Pointer(&word))
	return func() { cgocall(storeRoutine, unsafe.Pointer(&word)) }
}
