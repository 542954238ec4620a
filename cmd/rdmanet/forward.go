package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/spf13/cobra"

	"github.com/go-rdma/rdma/cmd/rdmanet/internal/forward"
)

func newForward() *cobra.Command {
	var (
		asJSON bool
		config = forward.Config{DialTimeout: 10 * time.Second}
		drain  = 25 * time.Second // within the 30 s that Kubernetes allows by default
	)
	cmd := &cobra.Command{
		Use:   "forward LISTEN TARGET",
		Short: "Forward connections between rdmanet and plain TCP or a Unix socket",
		Long: `Accept connections on LISTEN and join each to a new connection to TARGET.
An address that starts with rdmanet:// gets the best transport. A bare HOST:PORT
is plain TCP, and unix:PATH is a Unix socket. A pair of forwarders takes a program
that cannot be rebuilt across the fabric.

Half-closes and resets are passed on. SIGTERM, SIGHUP or an interrupt closes the
listener and lets open connections finish. The time limit, or a further SIGTERM or
interrupt, resets those that are left, and the exit status is then 1.`,
		Example: `  # Beside the server:
  rdmanet forward rdmanet://10.0.0.7:7379 127.0.0.1:6379
  # Beside the client:
  rdmanet forward 127.0.0.1:6379 rdmanet://10.0.0.7:7379
  rdmanet forward unix:/run/redis.sock rdmanet://10.0.0.7:7379`,
		Args:              operands("LISTEN", "TARGET"),
		ValidArgsFunction: cobra.NoFileCompletions,
		RunE: func(cmd *cobra.Command, args []string) (err error) {
			if config.Listen, err = parseSide(args[0], parseListen); err != nil {
				return err
			}
			if config.Target, err = parseSide(args[1], parseTarget); err != nil {
				return err
			}
			if !config.Listen.Accelerated && !config.Target.Accelerated {
				return errors.New("both addresses are plain; put rdmanet:// before the one that faces the fabric")
			}
			if err := checkVariables(); err != nil {
				return err
			}
			config.Log = slog.New(slog.NewTextHandler(cmd.OutOrStdout(), nil))
			if asJSON {
				config.Log = slog.New(slog.NewJSONHandler(cmd.OutOrStdout(), nil))
			}
			if err = forwardUntilSignal(cmd.Context(), config, drain); err != nil && !errors.Is(err, forward.ErrLoop) {
				return failure{err}
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "log one JSON object a line")
	addTime(cmd, "dial-timeout", timeFlag{limit: &config.DialTimeout}, "time limit for each dial of TARGET")
	addTime(cmd, "drain-timeout", timeFlag{limit: &drain, mayBeZero: true}, "how long open connections may go on after a signal")
	return cmd
}

func forwardUntilSignal(ctx context.Context, config forward.Config, drain time.Duration) error {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, syscall.SIGTERM, os.Interrupt)
	if !signal.Ignored(syscall.SIGHUP) { // as by nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	defer signal.Stop(signals)
	signal.Ignore(syscall.SIGPIPE) // connections outlive the reader of the log

	f, err := forward.Start(ctx, config)
	if err != nil {
		return err
	}
	<-signals
	ctx, cancel := context.WithTimeout(ctx, drain)
	defer cancel()
	go func() {
		for ctx.Err() == nil {
			select {
			case s := <-signals:
				// When a terminal closes, both the shell and the kernel may send SIGHUP.
				if s != syscall.SIGHUP {
					cancel()
				}
			case <-ctx.Done():
			}
		}
	}()
	return f.Shutdown(ctx)
}
