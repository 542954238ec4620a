//go:build unix

package gocmd

import (
	"fmt"
	"syscall"
)

// Exec becomes the command, which so has the tool's signals, streams and exit status.
func (c Command) Exec() error {
	return fmt.Errorf("%s: %w", c.Path, syscall.Exec(c.Path, append([]string{c.Path}, c.Args...), c.Env))
}
