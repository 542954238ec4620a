package host

import (
	"cmp"
	"context"
	"io"
	"os"
	"os/exec"
	"sync"

	"github.com/go-rdma/rdma/bench/internal/child"
	"github.com/go-rdma/rdma/bench/internal/trial"
	"github.com/go-rdma/rdma/bench/internal/worker"
)

// Local is this machine.
type Local struct {
	// Program is the workers' executable, by default this one.
	Program string
	// Group is the folder of their control group, if they get one.
	Group string
}

// Start implements Host.
func (l Local) Start(ctx context.Context, c trial.Condition) (io.ReadWriteCloser, error) {
	self, err := os.Executable()
	if err != nil {
		return nil, err
	}
	cmd := exec.CommandContext(ctx, cmp.Or(l.Program, self), worker.Argument)
	cmd.Stderr = os.Stderr
	var cores uint
	switch c {
	case trial.OneProc:
		cmd.Env = append(os.Environ(), "GOMAXPROCS=1")
	case trial.OneCore:
		cores = 1
	case trial.Hog:
		cores = 2
	}
	p := &process{cmd: cmd}
	if p.Writer, err = cmd.StdinPipe(); err != nil {
		return nil, err
	}
	if p.Reader, err = cmd.StdoutPipe(); err != nil {
		return nil, err
	}
	if err := child.Start(cmd, cores, l.Group); err != nil {
		return nil, err
	}
	return p, nil
}

// process is the link to a child, by its standard input and output.
type process struct {
	io.Reader
	io.Writer
	cmd  *exec.Cmd
	once sync.Once
}

func (p *process) Close() error {
	p.once.Do(func() {
		_ = p.cmd.Process.Kill()
		_ = p.cmd.Wait()
	})
	return nil
}
