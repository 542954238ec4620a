// Package agent runs a process, or builds a program, at the far end of a byte
// stream. One stream carries one job, and closing it ends the job. The same
// code serves this machine through a pipe and a guest through a serial port.
package agent

import (
	"encoding/gob"
	"fmt"
	"io"
	"sync"
	"syscall"
)

// Command describes a process to start.
type Command struct {
	Argv    []string
	Env     []string // added to the agent's environment
	Dir     string
	User    int    // uid and gid; 0 keeps the agent's
	Memlock uint64 // RLIMIT_MEMLOCK in bytes; 0 keeps the agent's
}

// ExitError reports a process that did not exit with status 0.
type ExitError struct {
	Code   int            // -1 if a signal ended the process
	Signal syscall.Signal // that signal
}

func (e *ExitError) Error() string {
	if e.Signal != 0 {
		return "signal: " + e.Signal.String()
	}
	return fmt.Sprintf("exit status %d", e.Code)
}

// ExitCode matches the method of [os/exec.ExitError].
func (e *ExitError) ExitCode() int { return e.Code }

type kind uint8

const (
	// To the agent.
	kindStart kind = iota + 1
	kindInput
	kindCloseInput
	kindSignal
	kindBuild

	// From the agent.
	kindStarted
	kindStdout
	kindStderr
	kindSignalled
	kindExited
	kindBuilt
	kindFailed
)

type message struct {
	Kind    kind
	Command *Command
	Program *Program
	Exit    *ExitError
	Signal  syscall.Signal
	Pid     int
	Data    []byte // input, output, a path or an error's text
}

// channel has one receiver and any number of senders.
type channel struct {
	dec *gob.Decoder

	mu  sync.Mutex
	enc *gob.Encoder
}

func newChannel(stream io.ReadWriter) *channel {
	return &channel{dec: gob.NewDecoder(stream), enc: gob.NewEncoder(stream)}
}

func (c *channel) send(m message) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.enc.Encode(m)
}

// receive returns the next message, or the error that a kindFailed one carries.
func (c *channel) receive() (message, error) {
	var m message
	if err := c.dec.Decode(&m); err != nil {
		return m, fmt.Errorf("lost the agent: %w", err)
	}
	if m.Kind == kindFailed {
		return m, fmt.Errorf("%s", m.Data)
	}
	return m, nil
}

// fail reports err to a client, if it is still there.
func (c *channel) fail(err error) {
	_ = c.send(message{Kind: kindFailed, Data: []byte(err.Error())})
}

// output sends what is written to it as messages of one kind.
type output struct {
	c    *channel
	kind kind
}

func (o output) Write(p []byte) (int, error) {
	if err := o.c.send(message{Kind: o.kind, Data: p}); err != nil {
		return 0, err
	}
	return len(p), nil
}
