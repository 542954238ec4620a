//go:build !linux

package verbs

import "os"

// Without a library no object exists that could reach these.

func mapAnonymous(int) ([]byte, error)                   { return nil, ErrUnsupported }
func mapFile(*os.File, int64, int, bool) ([]byte, error) { return nil, ErrUnsupported }
func unmap([]byte) error                                 { return ErrUnsupported }
func bindMemory([]byte, []NUMANode) error                { return ErrUnsupported }
func pinThread([]CPU) (undo func(), err error)           { return nil, ErrUnsupported }
func yieldThread()                                       {}
