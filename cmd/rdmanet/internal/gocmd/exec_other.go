//go:build !unix

package gocmd

import (
	"os"
	"os/exec"
	"os/signal"
)

// Exec runs the command, and exits as that does. The console interrupts both.
func (c Command) Exec() error {
	cmd := exec.Command(c.Path, c.Args...)
	cmd.Env, cmd.Stdin, cmd.Stdout, cmd.Stderr = c.Env, os.Stdin, os.Stdout, os.Stderr
	signal.Ignore(os.Interrupt)
	err := cmd.Run()
	if cmd.ProcessState != nil {
		os.Exit(cmd.ProcessState.ExitCode())
	}
	return err
}
