package status

import (
	"bufio"
	"context"
	"encoding/json"
	"io"
	"net"
	"strings"
	"time"

	"github.com/go-rdma/rdma/internal/transport"
)

// A call has three messages, each one line:
//
//	process: an Answer that is empty, or has only an error and ends the call
//	tool:    a Verb, and for Drain and Resume the names of transports, with spaces between
//	process: an Answer
//
// The tool waits for the first. So a process that was stopped finds no order when it goes on,
// of which the operator has been told that it failed.

// Verb is what the tool asks for.
type Verb string

// The verbs.
const (
	Summary Verb = "summary" // a report without the connections
	Details Verb = "details"
	Drain   Verb = "drain"
	Resume  Verb = "resume"
)

// Answer is a message of the process, in JSON.
type Answer struct {
	Error  string  `json:"error,omitempty"`
	Report *Report `json:"report,omitempty"`
	// Moving counts the connections that a Drain has started to move.
	Moving int `json:"moving,omitempty"`
}

const (
	// callTime is how long a tool may take over its call.
	callTime = 10 * time.Second
	// maxRequest is far more than the longest request.
	maxRequest = 256
)

// refuse cannot block, since the socket's buffer is empty.
func refuse(c *net.UnixConn) {
	_ = json.NewEncoder(c).Encode(Answer{Error: "it answers only its own user and root"})
	_ = c.Close()
}

// answer serves one call. The end of ctx cuts short what waits for the tool.
func (s *Server) answer(ctx context.Context, c *net.UnixConn) {
	defer c.Close()
	_ = c.SetDeadline(time.Now().Add(callTime))
	keep := context.AfterFunc(ctx, func() { _ = c.Close() })
	defer keep()
	out := json.NewEncoder(c)
	if out.Encode(Answer{}) != nil {
		return
	}
	line, err := bufio.NewReaderSize(io.LimitReader(c, maxRequest), maxRequest).ReadString('\n')
	if err != nil {
		return
	}
	verb, names, _ := strings.Cut(strings.TrimSpace(line), " ")
	if Verb(verb) == Resume {
		keep() // it may end the socket's last use, and its answer is too short to block
	}
	_ = out.Encode(s.obey(Verb(verb), strings.Fields(names)))
}

func (s *Server) obey(verb Verb, names []string) (a Answer) {
	kinds := make([]transport.Kind, len(names))
	for i, name := range names {
		if kinds[i], _ = transport.Parse(name); kinds[i] == transport.TCP {
			return Answer{Error: "it can drain and resume only shm and rdma"}
		}
	}
	switch verb {
	case Summary:
		a.Report = s.report()
	case Details:
		a.Report = s.report()
		a.Report.Connections = s.connections()
	case Drain:
		for _, kind := range kinds {
			a.Moving += s.Ledger.Drain(kind)
		}
	case Resume:
		for _, kind := range kinds {
			s.Ledger.Resume(kind)
		}
	default:
		a.Error = "its version of rdmanet does not know the request"
	}
	return a
}
