package main

import (
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/operator"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/internal/status"
	"github.com/go-rdma/rdma/rdmanet"
)

// orderResult is the JSON of drain and resume.
type orderResult struct {
	PID        operator.PID `json:"pid"`
	Program    string       `json:"program,omitempty"`
	Transports []string     `json:"transports"`
	Moving     int          `json:"moving"`
	Error      string       `json:"error,omitempty"`
}

// drainable is a requirement without TCP.
type drainable struct{ requirement }

func (d *drainable) Set(list string) error {
	for _, name := range settings.Fields(list) {
		var t rdmanet.Transport
		switch err := t.UnmarshalText([]byte(name)); {
		case err != nil:
			return fmt.Errorf("%q is not a transport; want shm, rdma or both", name)
		case t == rdmanet.TCP:
			return errors.New("tcp is never drained; want shm, rdma or both")
		}
	}
	return d.requirement.Set(list)
}

func newDrain() *cobra.Command {
	return newOrder(status.Drain, &cobra.Command{
		Short: "Move a process's connections to TCP, and keep them there",
		Long: `Move a process's connections to TCP without losing a byte, and keep new ones there
until "rdmanet resume". It does not wait: "rdmanet status" shows when all have moved.`,
		Example: "  rdmanet drain 4711\n  rdmanet drain --transport rdma 4711",
	}, func(r orderResult) string {
		return fmt.Sprintf("keeps off %s; connections that are moving to TCP: %d", strings.Join(r.Transports, " and "), r.Moving)
	})
}

func newResume() *cobra.Command {
	return newOrder(status.Resume, &cobra.Command{
		Short:   "Let a drained process use the faster transports again",
		Long:    "Let a drained process use the faster transports again. Its connections return within a few seconds.",
		Example: "  rdmanet resume 4711",
	}, func(r orderResult) string { return "may use " + strings.Join(r.Transports, " and ") + " again" })
}

// newOrder completes a command that tells a process what to do with its transports.
func newOrder(verb status.Verb, cmd *cobra.Command, outcome func(orderResult) string) *cobra.Command {
	var (
		asJSON  bool
		chosen  drainable
		request = operator.Request{Verb: verb, Timeout: answerTime}
	)
	cmd.Use, cmd.Args, cmd.ValidArgsFunction = string(verb)+" PID", operands("PID"), cobra.NoFileCompletions
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		pid, err := parsePID(args[0])
		if err != nil {
			return err
		}
		for _, t := range []rdmanet.Transport{rdmanet.SharedMemory, rdmanet.RDMA} {
			if chosen.metBy(t) {
				request.Transports = append(request.Transports, t.String())
			}
		}
		call := operator.Call(cmd.Context(), pid, request)
		result := orderResult{PID: pid, Program: call.Program, Transports: request.Transports, Moving: call.Moving}
		if call.Err != nil {
			result.Error, err = call.Err.Error(), fmt.Errorf("process %d: %w", pid, call.Err)
		}
		if asJSON {
			err = errors.Join(err, printJSON(cmd.OutOrStdout(), result))
		} else if err == nil {
			_, err = io.WriteString(cmd.OutOrStdout(), fmt.Sprintf("process %d (%s) %s\n", pid, printable(call.Program), outcome(result)))
		}
		if err != nil {
			return failure{err}
		}
		return nil
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the result as JSON")
	cmd.Flags().Var(&chosen, "transport", "shm or rdma alone, instead of both")
	_ = cmd.RegisterFlagCompletionFunc("transport", cobra.FixedCompletions([]string{"rdma", "shm"}, cobra.ShellCompDirectiveNoFileComp)) // the flag exists
	addTime(cmd, "timeout", timeFlag{limit: &request.Timeout}, "how long the process may take to answer")
	return cmd
}
