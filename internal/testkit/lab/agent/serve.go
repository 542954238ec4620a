package agent

import (
	"errors"
	"io"
	"net"
	"os"
	"os/exec"
	"runtime"
	"syscall"
	"time"
)

// inputQueue is how many writes may wait for a process that is not reading
// before they hold up a signal sent after them.
const inputQueue = 1024

// Local returns a stream to an agent inside this process.
func Local() net.Conn {
	near, far := net.Pipe()
	go Serve(far)
	return near
}

// Serve runs the process that [Start] asks for on stream, and closes stream.
func Serve(stream io.ReadWriteCloser) {
	defer stream.Close()

	c := newChannel(stream)
	m, err := c.receive()
	if err != nil || m.Command == nil || len(m.Command.Argv) == 0 {
		c.fail(errors.New("no command given"))
		return
	}

	// The child dies with the thread that started it, so keep that one alive.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	p, err := startChild(c, m.Command)
	if err != nil {
		c.fail(err)
		return
	}
	_ = c.send(message{Kind: kindStarted, Pid: p.cmd.Process.Pid})

	input := make(chan message, inputQueue)
	go p.feed(input)
	go p.obey(c, input)

	var exit *exec.ExitError
	switch err := p.wait(); {
	case err == nil, errors.Is(err, exec.ErrWaitDelay):
		_ = c.send(message{Kind: kindExited})
	case errors.As(err, &exit):
		e := &ExitError{Code: exit.ExitCode()}
		if status, ok := exit.Sys().(syscall.WaitStatus); ok && status.Signaled() {
			e.Signal = status.Signal()
		}
		_ = c.send(message{Kind: kindExited, Exit: e})
	default:
		c.fail(err)
	}
}

type child struct {
	cmd   *exec.Cmd
	stdin io.WriteCloser
}

func startChild(c *channel, command *Command) (*child, error) {
	cmd, err := confine(command)
	if err != nil {
		return nil, err
	}
	cmd.Dir = command.Dir
	cmd.Env = append(os.Environ(), command.Env...)
	cmd.Stdout, cmd.Stderr = output{c, kindStdout}, output{c, kindStderr}
	cmd.WaitDelay = 10 * time.Second // for a daemon that left the group and kept the pipes
	stdin, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	return &child{cmd: cmd, stdin: stdin}, cmd.Start()
}

// obey carries out the client's requests, and kills the child when it goes.
func (p *child) obey(c *channel, input chan<- message) {
	defer close(input)
	for {
		m, err := c.receive()
		switch {
		case err != nil:
			_ = p.cmd.Process.Kill()
			return
		case m.Kind == kindSignal:
			_ = p.cmd.Process.Signal(m.Signal) // fails only if the child has ended
			_ = c.send(message{Kind: kindSignalled})
		default:
			input <- m
		}
	}
}

// feed drops what the child no longer reads.
func (p *child) feed(input <-chan message) {
	for m := range input {
		if m.Kind == kindCloseInput {
			_ = p.stdin.Close()
		} else {
			_, _ = p.stdin.Write(m.Data)
		}
	}
}
