package main

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/doctor"
)

func newDoctor() *cobra.Command {
	var (
		asJSON   bool
		required requirement
	)
	cmd := &cobra.Command{
		Use:   "doctor",
		Short: "Check this host, and say how to mend what is wrong",
		Long: `Check the build, the RDMANET_* variables, the libraries, the devices and the limits,
and connect to this process on each transport. No other host is contacted.

Run it as the service runs: as its user, in its container, with its variables.

The exit status is 1 if a check fails, or if none of the allowed transports works.
Otherwise a host without an RDMA device gets only warnings, unless --require
asks for rdma.`,
		Example:           "  rdmanet doctor\n  rdmanet doctor --require rdma --json",
		Args:              operands(),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, _ []string) error {
			report, show := doctor.Examine(cmd.Context()), printReport
			if asJSON {
				show = printJSON
			}
			switch err := show(cmd.OutOrStdout(), report); {
			case err != nil:
				return failure{err}
			case report.Status == doctor.Fail:
				return failure{errors.New("a check failed")}
			case len(required) > 0 && !slices.ContainsFunc(report.Transports, required.metBy):
				return failure{fmt.Errorf("%v is required, and does not work", required)}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the report as JSON")
	addRequire(cmd, &required, "fail unless one of these works: a comma list of shm, rdma and tcp")
	return cmd
}

func printReport(w io.Writer, report doctor.Report) error {
	var b strings.Builder
	for _, f := range report.Findings {
		text := f.Detail
		if f.Subject != "" {
			text = f.Subject + ": " + text
		}
		if f.Code != "" {
			text += " [" + string(f.Code) + "]"
		}
		fmt.Fprintf(&b, "%-4s  %-11s  %s\n", f.Status, f.Check, printable(text))
		if f.Fix != "" {
			fmt.Fprintf(&b, "%19s$ %s\n", "", printable(f.Fix))
		}
	}
	_, err := io.WriteString(w, b.String())
	return err
}
