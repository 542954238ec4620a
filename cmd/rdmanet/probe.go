package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/go-rdma/rdma/internal/reason"
	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
)

func newProbe() *cobra.Command {
	var (
		asJSON   bool
		required requirement
		timeout  = 5 * time.Second
	)
	cmd := &cobra.Command{
		Use:   "probe HOST:PORT",
		Short: "Tell which transport a dial gets, and why no better",
		Long: `Dial once and hang up. Print the transport, why it is no better, and how long
set-up took. The server sees a connection that closes without sending a byte.

The exit status is 1 if there is no connection, or none that meets --require.`,
		Example:           "  rdmanet probe 10.0.0.7:8080\n  rdmanet probe --require rdma --timeout 2s localhost:8080",
		Args:              operands("HOST:PORT"),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) error {
			target, err := parseTarget(args[0])
			if err != nil {
				return err
			}
			if err := checkVariables(); err != nil {
				return err
			}
			ctx, cancel := context.WithTimeout(cmd.Context(), timeout)
			defer cancel()
			result, err := probe(ctx, target.Address, required)
			if err != nil {
				result.Error = err.Error()
			}
			show := printProbe
			if asJSON {
				show = printJSON
			}
			if showErr := show(cmd.OutOrStdout(), result); err == nil {
				err = showErr
			}
			if err != nil {
				return failure{err}
			}
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the result as JSON")
	addRequire(cmd, &required, "try only these, and fail on any other: a comma list of shm, rdma and tcp")
	addTime(cmd, "timeout", timeFlag{limit: &timeout}, "time limit for the dial")
	return cmd
}

// probeResult is what probe prints. Its JSON names stay for good.
type probeResult struct {
	Address      string             `json:"address"`
	Transport    *rdmanet.Transport `json:"transport,omitempty"` // nil without a connection
	Device       string             `json:"device,omitempty"`
	RingBytes    settings.Size      `json:"ring_bytes,omitempty"`
	SetupSeconds float64            `json:"setup_seconds,omitempty"`
	Code         rdmanet.ReasonCode `json:"code,omitempty"`
	Reason       string             `json:"reason,omitempty"`
	Remedy       string             `json:"remedy,omitempty"`
	Error        string             `json:"error,omitempty"`
}

// probe returns what it learnt even with an error.
func probe(ctx context.Context, address string, required requirement) (probeResult, error) {
	dialer := rdmanet.Dialer{Config: rdmanet.Config{Upgrade: rdmanet.UpgradeDial}}
	if len(required) > 0 {
		// With TCP, a server that is up but slow is told from one that is down.
		dialer.Config.Transports = append(slices.Clone(required), rdmanet.TCP)
	}
	if s, err := settings.FromEnv(os.Getenv); err == nil {
		// A dial with a set-up timeout waits for the link itself, not only for the agreement.
		dialer.Config.SetupTimeout = s.SetupTimeout
	}
	result, start := probeResult{Address: address}, time.Now()
	c, err := dialer.DialContext(ctx, "tcp", address)
	if err != nil {
		result.explain(err)
		return result, err
	}
	defer c.Close()
	info := rdmanet.Inspect(c)
	result.SetupSeconds = time.Since(start).Seconds()
	result.Transport, result.Device, result.RingBytes = &info.Transport, info.Device, settings.Size(info.RingSize)
	result.explain(info.Reason)
	if !required.metBy(info.Transport) {
		return result, fmt.Errorf("%v is required, and the connection is on %v", required, info.Transport)
	}
	return result, nil
}

// explain takes over the reason in err's chain, if there is one.
func (r *probeResult) explain(err error) {
	if r.Code = rdmanet.CodeOf(err); r.Code != "" {
		why := reason.Of(err)
		r.Reason, r.Remedy = why.Cause.Error(), why.Code.Remedy()
	}
}

func printProbe(w io.Writer, r probeResult) error {
	if r.Transport == nil {
		return nil // the error says it all
	}
	var b strings.Builder
	row := func(name, value string) { fmt.Fprintf(&b, "%-9s  %s\n", name, printable(value)) }
	row("transport", r.Transport.String())
	if r.Device != "" {
		row("device", r.Device)
	}
	if r.RingBytes != 0 {
		row("ring", r.RingBytes.String())
	}
	row("set-up", fmt.Sprintf("%.2f ms", 1000*r.SetupSeconds))
	if r.Code != "" {
		row("reason", fmt.Sprintf("%s [%s]", r.Reason, r.Code))
		row("remedy", r.Remedy)
	}
	_, err := io.WriteString(w, b.String())
	return err
}
