//go:build !linux

package agent

import (
	"errors"
	"os/exec"
)

func confine(c *Command) (*exec.Cmd, error) {
	if c.User != 0 || c.Memlock != 0 {
		return nil, errors.New("a user or a memlock limit can be set on Linux only")
	}
	cmd := exec.Command(c.Argv[0], c.Argv[1:]...)
	return cmd, cmd.Err
}

func (p *child) wait() error { return p.cmd.Wait() }
