//go:build !linux

package child

import (
	"errors"
	"os/exec"
)

// Start fails, since there is nothing but TCP to measure here.
func Start(*exec.Cmd, uint) error { return errors.New("the benchmark runs on Linux only") }
