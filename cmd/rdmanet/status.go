package main

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/operator"
	"github.com/go-rdma/rdma/internal/status"
)

// answerTime is the default of --timeout for a call to a process.
const answerTime = 3 * time.Second

// processStatus is one process in the JSON of status.
type processStatus struct {
	PID     operator.PID `json:"pid"`
	Program string       `json:"program,omitempty"`
	Error   string       `json:"error,omitempty"`
	*status.Report
}

// survey is what status has learnt at one time.
type survey struct {
	Time      time.Time       `json:"time"`
	Processes []processStatus `json:"processes"`
}

type statusCommand struct {
	pid                       operator.PID // zero for all
	asJSON, prometheus, watch bool
	interval, timeout         time.Duration
}

func newStatus() *cobra.Command {
	s := statusCommand{interval: time.Second, timeout: answerTime}
	cmd := &cobra.Command{
		Use:   "status [PID]",
		Short: "List the processes that use rdmanet, or the connections of one",
		Long: `List the processes that use rdmanet, or the listeners and connections of one.

A process answers its own user and root, while it has a connection or a listener
or is drained. Root on a host also reaches the processes in its containers.

The exit status is 1 if the process with the given PID does not answer.`,
		Example:           "  rdmanet status\n  rdmanet status --watch $(pidof etcd)\n  rdmanet status --prometheus",
		Args:              func(cmd *cobra.Command, args []string) error { return operands()(cmd, args[min(len(args), 1):]) },
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if len(args) > 0 {
				if s.pid, err = parsePID(args[0]); err != nil {
					return err
				}
			}
			if s.prometheus && (s.asJSON || s.watch) {
				return errors.New("--prometheus prints one scrape, and goes with neither --json nor --watch")
			}
			if s.watch = s.watch || cmd.Flags().Changed("interval") && !s.prometheus; s.watch {
				err = s.repeat(cmd.Context(), cmd.OutOrStdout())
			} else {
				err = s.show(cmd.Context(), cmd.OutOrStdout(), cmd.ErrOrStderr())
			}
			if err != nil {
				return failure{err}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&s.asJSON, "json", false, "print JSON; with --watch, one object a line")
	cmd.Flags().BoolVar(&s.prometheus, "prometheus", false, "print metrics in Prometheus's text format")
	cmd.Flags().BoolVarP(&s.watch, "watch", "w", false, "print again and again, until interrupted")
	addTime(cmd, "interval", timeFlag{limit: &s.interval}, "watch, with this pause")
	addTime(cmd, "timeout", timeFlag{limit: &s.timeout}, "how long a process may take to answer")
	return cmd
}

func parsePID(text string) (operator.PID, error) {
	pid, err := strconv.ParseInt(strings.Trim(text, " \t\r\n\u00a0\ufeff\"',"), 10, 32)
	if err != nil || pid <= 0 {
		return 0, fmt.Errorf("%q is not a PID; want one number, which `rdmanet status` lists", text)
	}
	return operator.PID(pid), nil
}

func (s *statusCommand) ask(ctx context.Context) (v survey, err error) {
	request := operator.Request{Verb: status.Summary, Timeout: s.timeout}
	var results []operator.Result
	if s.pid == 0 {
		results, err = operator.CallAll(ctx, request)
	} else {
		if !s.prometheus {
			request.Verb = status.Details
		}
		results = append(results, operator.Call(ctx, s.pid, request))
	}
	v = survey{Time: time.Now(), Processes: make([]processStatus, len(results))}
	for i, r := range results {
		if v.Processes[i] = (processStatus{PID: r.PID, Program: r.Program, Report: r.Report}); r.Err != nil {
			v.Processes[i].Error = r.Err.Error()
		}
	}
	return v, err
}

func (p processStatus) failure() error { return fmt.Errorf("process %d: %s", p.PID, p.Error) }

func (s *statusCommand) show(ctx context.Context, stdout, stderr io.Writer) error {
	v, err := s.ask(ctx)
	if err != nil {
		return err
	}
	var unanswered error
	if s.pid != 0 && v.Processes[0].Report == nil {
		unanswered = v.Processes[0].failure()
	}
	switch {
	case s.asJSON:
		err = printJSON(stdout, v)
	case unanswered != nil:
	case s.prometheus:
		for _, p := range v.Processes {
			if p.Report == nil {
				fmt.Fprintln(stderr, "rdmanet status:", printable(p.failure().Error()))
			}
		}
		err = printMetrics(stdout, v.Processes, s.pid == 0)
	default:
		_, err = io.WriteString(stdout, s.text(v))
	}
	return errors.Join(unanswered, err)
}

func (s *statusCommand) text(v survey) string {
	if s.pid == 0 {
		return listProcesses(v.Processes)
	}
	return describeProcess(v.Processes[0])
}

// repeat goes on while the process does not answer, as between two connections, and ends
// once it has gone.
func (s *statusCommand) repeat(ctx context.Context, stdout io.Writer) error {
	for {
		v, err := s.ask(ctx)
		if err != nil {
			return err
		}
		var frame bytes.Buffer
		switch {
		case s.asJSON:
			err = printJSONLine(&frame, v)
		case isTerminal(stdout):
			const clearScreen = "\x1b[H\x1b[2J"
			fmt.Fprintf(&frame, "%s%s\n%s", clearScreen, v.Time.Format(time.DateTime), s.text(v))
		default:
			fmt.Fprintf(&frame, "%s\n%s\n", v.Time.Format(time.DateTime), s.text(v))
		}
		if err == nil {
			_, err = frame.WriteTo(stdout)
		}
		if err != nil {
			return err
		}
		if s.pid != 0 && v.Processes[0].Report == nil && !operator.Exists(s.pid) {
			return v.Processes[0].failure()
		}
		time.Sleep(s.interval)
	}
}

func isTerminal(w io.Writer) bool {
	file, ok := w.(*os.File)
	if !ok {
		return false
	}
	info, err := file.Stat()
	return err == nil && info.Mode()&os.ModeCharDevice != 0
}
