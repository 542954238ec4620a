package main

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/go-rdma/rdma/internal/settings"
	"github.com/go-rdma/rdma/rdmanet"
)

// explainFlag adds what is accepted to the error about an unknown flag.
func explainFlag(cmd *cobra.Command, err error) error {
	if !strings.HasPrefix(err.Error(), "unknown ") { // pflag has a type for it only since 1.0.7
		return err
	}
	var names []string
	cmd.Flags().VisitAll(func(f *pflag.Flag) { names = append(names, "--"+f.Name) })
	return fmt.Errorf("%w; want one of %s", err, strings.Join(names, ", "))
}

// checkVariables fails for an RDMANET_* value that would fail every dial.
func checkVariables() error {
	_, err := settings.FromEnv(os.Getenv)
	return err
}

// timeFlag is a time limit. An empty value keeps the default.
type timeFlag struct {
	limit     *time.Duration
	mayBeZero bool
}

func (f timeFlag) String() string { return f.limit.String() }
func (timeFlag) Type() string     { return "duration" }

func (f timeFlag) Set(text string) error {
	text = strings.ToLower(strings.Trim(strings.Join(strings.Fields(text), ""), ","))
	if text == "" {
		return nil
	}
	d, err := time.ParseDuration(text)
	switch {
	case err != nil || d < 0:
		return errors.New("want a time with its unit, such as 500ms or 10s")
	case d == 0 && !f.mayBeZero:
		return errors.New("want a time above zero, such as 500ms or 10s")
	}
	*f.limit = d
	return nil
}

func addTime(cmd *cobra.Command, name string, value timeFlag, usage string) {
	cmd.Flags().Var(value, name, usage)
	_ = cmd.RegisterFlagCompletionFunc(name, cobra.NoFileCompletions) // the flag exists
}

// requirement is met by any of its transports, and by all if it has none.
type requirement []rdmanet.Transport

func (r requirement) metBy(t rdmanet.Transport) bool { return len(r) == 0 || slices.Contains(r, t) }
func (*requirement) Type() string                    { return "transports" }

func (r requirement) String() string {
	names := make([]string, len(r))
	for i, t := range r {
		names[i] = t.String()
	}
	return strings.Join(names, " or ")
}

func (r *requirement) Set(list string) error {
	for _, name := range settings.Fields(list) {
		var t rdmanet.Transport
		if t.UnmarshalText([]byte(name)) != nil {
			return fmt.Errorf("%q is not a transport; want a comma list of shm, rdma and tcp", name)
		}
		if !slices.Contains(*r, t) {
			*r = append(*r, t)
		}
	}
	return nil
}

func addRequire(cmd *cobra.Command, r *requirement, usage string) {
	cmd.Flags().Var(r, "require", usage)
	choices := cobra.FixedCompletions([]string{"rdma", "shm", "tcp"}, cobra.ShellCompDirectiveNoFileComp)
	_ = cmd.RegisterFlagCompletionFunc("require", choices) // the flag exists
}
