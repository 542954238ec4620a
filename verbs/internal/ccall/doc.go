// Package ccall calls C functions on linux/amd64.
//
// The releases of purego that build with Go 1.24 store a pointer above their own frame
// there, on the thread's system stack. That can be the return address of the thread's
// first function, so the process crashes when a goroutine that is locked to the thread exits.
package ccall
