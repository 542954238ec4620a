package agent

import (
	"io"
	"net"
	"sync"
	"syscall"
	"time"
)

// Process is a process that an agent runs.
type Process struct {
	stream net.Conn
	c      *channel

	started chan struct{} // closed once pid is set
	pid     int

	signalling sync.Mutex // one signal is in flight at a time
	signalled  chan struct{}

	done chan struct{} // closed once err is set and all output is written
	err  error
}

// Start has the agent on stream run a command, and takes ownership of stream.
// One goroutine writes both stdout and stderr.
func Start(stream net.Conn, command Command, stdout, stderr io.Writer) (*Process, error) {
	p := &Process{
		stream:    stream,
		c:         newChannel(stream),
		started:   make(chan struct{}),
		signalled: make(chan struct{}, 1),
		done:      make(chan struct{}),
	}
	if err := p.c.send(message{Kind: kindStart, Command: &command}); err != nil {
		_ = stream.Close()
		return nil, err
	}
	go func() {
		p.err = p.follow(stdout, stderr)
		_ = stream.Close()
		close(p.done)
	}()
	select {
	case <-p.started:
	case <-p.done:
		if p.pid == 0 {
			return nil, p.err
		}
	}
	return p, nil
}

func (p *Process) follow(stdout, stderr io.Writer) error {
	for {
		m, err := p.c.receive()
		if err != nil {
			return err
		}
		switch m.Kind {
		case kindStarted:
			p.pid = m.Pid
			close(p.started)
		case kindStdout:
			_, err = stdout.Write(m.Data)
		case kindStderr:
			_, err = stderr.Write(m.Data)
		case kindSignalled:
			p.signalled <- struct{}{}
		case kindExited:
			if m.Exit != nil {
				return m.Exit
			}
			return nil
		}
		if err != nil {
			return err
		}
	}
}

// Pid returns the process's id on its own host.
func (p *Process) Pid() int { return p.pid }

// Input queues data for the process's standard input.
func (p *Process) Input(data []byte) error {
	return p.c.send(message{Kind: kindInput, Data: data})
}

// CloseInput closes standard input after what is queued, if the process runs.
func (p *Process) CloseInput() { _ = p.c.send(message{Kind: kindCloseInput}) }

// Signal returns once sig has been sent or the process has ended.
func (p *Process) Signal(sig syscall.Signal) {
	p.signalling.Lock()
	defer p.signalling.Unlock()
	if p.c.send(message{Kind: kindSignal, Signal: sig}) != nil {
		return
	}
	select {
	case <-p.signalled:
	case <-p.done:
	}
}

// Done is closed when the process has ended and all its output is written.
func (p *Process) Done() <-chan struct{} { return p.done }

// Wait waits for the process. An unsuccessful exit is an [*ExitError].
func (p *Process) Wait() error {
	<-p.done
	return p.err
}

// Abandon gives up the process. Its agent kills it.
func (p *Process) Abandon() {
	// Closing a multiplexed stream does not wake its reader; a deadline does.
	_ = p.stream.SetDeadline(time.Now())
	<-p.done
}
