// Package abi holds the structures and constants of libibverbs and librdmacm,
// generated from their headers by verbs/mkabi.sh.
//
// C pointers are uintptr, so the garbage collector never looks at them. Systems
// that cannot load the libraries compile the x86-64 file and never use it.
package abi
