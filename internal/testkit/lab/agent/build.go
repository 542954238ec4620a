package agent

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"slices"
)

// Program describes a main package to build.
type Program struct {
	Dir   string // the package's directory
	Env   []string
	Flags []string
	// Tool is the directory of the rdmanet command, if `rdmanet go` is to build the program.
	Tool string
}

// Build compiles the program on this machine, into the file out.
func (p Program) Build(ctx context.Context, out string) error {
	argv := slices.Concat([]string{"go", "build", "-o", out}, p.Flags, []string{"."})
	if p.Tool != "" {
		tool := out + "-tool"
		if err := (Program{Dir: p.Tool}).Build(ctx, tool); err != nil {
			return err
		}
		argv = slices.Insert(argv, 0, tool)
	}
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Dir = p.Dir
	cmd.Env = append(cmd.Environ(), p.Env...)
	if _, err := os.Stat(p.Dir); err != nil {
		return err
	}
	if text, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("go build in %s: %w\n%s", p.Dir, err, text)
	}
	return nil
}

// RequestBuild has [ServeBuild] build the program, and returns its path.
func RequestBuild(stream io.ReadWriter, p Program) (string, error) {
	c := newChannel(stream)
	if err := c.send(message{Kind: kindBuild, Program: &p}); err != nil {
		return "", err
	}
	m, err := c.receive()
	if err != nil {
		return "", err
	}
	return string(m.Data), nil
}

// ServeBuild answers one [RequestBuild] with the path that build returns.
func ServeBuild(stream io.ReadWriter, build func(Program) (string, error)) {
	c := newChannel(stream)
	m, err := c.receive()
	if err != nil || m.Program == nil {
		c.fail(errors.New("no program given"))
		return
	}
	path, err := build(*m.Program)
	if err != nil {
		c.fail(err)
		return
	}
	_ = c.send(message{Kind: kindBuilt, Data: []byte(path)})
}
